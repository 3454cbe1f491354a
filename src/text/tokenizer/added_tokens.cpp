#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "text/tokenizer/component.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

size_t skip_spaces_back(std::string_view text, size_t position, size_t limit) {
  while (position > limit) {
    const size_t before = utf8::previous(text, position);
    if (!utf8::is_space(utf8::code_point(text.substr(before)))) break;
    position = before;
  }
  return position;
}

size_t skip_spaces(std::string_view text, size_t position) {
  while (position < text.size() && utf8::is_space(utf8::code_point(text.substr(position)))) {
    position = utf8::next(text, position);
  }
  return position;
}

AddedToken read_token(const Json& entry) {
  const bool special = flag_of(entry, "special");
  return {.content = entry.at("content").as_string(),
          .special = special,
          .normalized = flag_of(entry, "normalized", !special),
          .single_word = flag_of(entry, "single_word"),
          .lstrip = flag_of(entry, "lstrip"),
          .rstrip = flag_of(entry, "rstrip")};
}

}  // namespace

void TokenMatcher::add(const AddedToken& token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  size_t node = 0;
  for (const char byte : token.content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  if (trie_[node].token == nullptr) trie_[node].token = &token;
  if (token.single_word && !word_character_) {
    word_character_ =
        Regex::from_oniguruma(R"([\p{Alphabetic}\p{L}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}])");
  }
}

const AddedToken* TokenMatcher::longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  const Node* node = trie_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token != nullptr) longest = node->token;
  }
  return longest;
}

bool TokenMatcher::touches_word(std::string_view text, size_t begin, size_t end) const {
  const auto is_word = [&](size_t position) {
    std::string_view rest = text.substr(position);
    return word_character_->find(utf8::pop_front(rest)).has_value();
  };
  return (begin > 0 && is_word(utf8::previous(text, begin))) || (end < text.size() && is_word(end));
}

void TokenMatcher::split(Piece piece, const PreTokenizer::Sink& pieces,
                         const TokenSink& tokens) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  const auto pass_text_until = [&](size_t end) {
    if (done < end) pieces({text.substr(done, end - done), piece.starts_input && done == 0});
  };
  for (size_t position = 0; position < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(position));
    const size_t begin = position;
    position += token != nullptr ? token->content.size() : 1;
    if (token == nullptr || (token->single_word && touches_word(text, begin, position))) continue;

    pass_text_until(token->lstrip ? skip_spaces_back(text, begin, done) : begin);
    tokens(token->id);
    // A token made of spaces may lie within those that the one before it swallowed.
    done = token->rstrip ? skip_spaces(text, std::max(done, position)) : position;
  }
  pass_text_until(text.size());
}

AddedTokens::AddedTokens(const Json::Array& entries, const Vocabulary& vocabulary,
                         const Normalizer& normalizer) {
  // Like `tokenizers`, number new tokens in order, whatever ids the entries state.
  auto next_id = static_cast<TokenId>(vocabulary.size());
  std::unordered_set<std::string> seen;
  for (const Json& entry : entries) {
    AddedToken token = read_token(entry);
    if (token.content.empty() || !seen.insert(token.content).second) continue;
    token.id = vocabulary.find(token.content).value_or(next_id);
    next_id = std::max(next_id, token.id + 1);
    if (token.normalized) {
      // `tokenizers` decodes to the normalised spelling, and skips only the original one.
      const std::string original = std::exchange(token.content, normalizer.apply(token.content));
      token.special &= token.content == original;
    }
    const AddedToken& stored = tokens_.try_emplace(token.id, token).first->second;
    (stored.normalized ? normalized_ : raw_).add(stored);
  }
}

const AddedToken* AddedTokens::find(TokenId id) const {
  const auto entry = tokens_.find(id);
  return entry == tokens_.end() ? nullptr : &entry->second;
}

}  // namespace lockstep::text
