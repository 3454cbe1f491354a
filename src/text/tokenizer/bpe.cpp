#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <string>
#include <utility>

#include "base/hash.h"
#include "text/tokenizer/component.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

Vocabulary vocabulary_of_plain_bpe(const Json& config) {
  // Old files leave the type out.
  if (config.find("type") != nullptr && type_of(config) != "BPE") {
    refuse_component("model", config, "BPE");
  }
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = config[option];
    const bool is_off = value.is_null() || value == "" || value == 0 || value == 0.0;
    if (!is_off) fail<InvalidArgument>("BPE with a {} is not supported", option);
  }
  return Vocabulary(config.at("vocab"));
}

/// A merge is spelled "a b" or ["a", "b"].
std::pair<std::string_view, std::string_view> halves_of(const Json& merge) {
  if (merge.is_string()) {
    const std::string_view text = merge.as_string();
    const size_t space = text.find(' ');
    if (space != std::string_view::npos) return {text.substr(0, space), text.substr(space + 1)};
  } else if (const Json::Array& pair = merge.as_array(); pair.size() == 2) {
    return {pair[0].as_string(), pair[1].as_string()};
  }
  fail<InvalidArgument>("the merge {} is not a pair of tokens", merge.excerpt());
}

}  // namespace

Bpe::Bpe(const Json& config)
    : vocabulary_(vocabulary_of_plain_bpe(config)),
      fuse_unknown_(flag_of(config, "fuse_unk")),
      ignore_merges_(flag_of(config, "ignore_merges")) {
  read_merges(config.at("merges").as_array());
  if (const Json& unknown = config["unk_token"]; !unknown.is_null()) {
    unknown_ = vocabulary_.find(unknown.as_string());
  }
  if (flag_of(config, "byte_fallback")) {
    for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
      byte_tokens_[byte] = vocabulary_.find(fmt::format("<0x{:02X}>", byte));
    }
  }
}

TokenId Bpe::require_token(std::string_view token) const {
  const std::optional<TokenId> id = vocabulary_.find(token);
  if (!id) fail<InvalidArgument>("a merge needs {}, which is no token", Json(token).excerpt());
  return *id;
}

void Bpe::read_merges(const Json::Array& merges) {
  merges_.resize(std::bit_ceil(merges.size() * 3 / 2 + 1));
  longest_token_with_.fill(4);  // A character that is never merged.
  std::string joined;
  int32_t rank = 0;
  for (const Json& spelling : merges) {
    const auto [left, right] = halves_of(spelling);
    joined.assign(left).append(right);
    const Merge merge{require_token(left), require_token(right), require_token(joined), rank++};
    merges_[slot_of(merge.left, merge.right)] = merge;
    for (const uint8_t byte : joined) {
      longest_token_with_[byte] = std::max(longest_token_with_[byte], joined.size());
    }
  }
}

size_t Bpe::slot_of(TokenId left, TokenId right) const {
  const size_t mask = merges_.size() - 1;
  for (size_t slot = mix_bits(static_cast<uint64_t>(left) << 32 | right);; ++slot) {
    const Merge& merge = merges_[slot & mask];
    if (merge.left == kNone || (merge.left == left && merge.right == right)) return slot & mask;
  }
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const {
  if (const auto id = ignore_merges_ ? vocabulary_.find(word) : std::nullopt) {
    ids.push_back(*id);
    return;
  }
  if (!std::in_range<int32_t>(word.size())) fail<InvalidArgument>("a word is longer than 2 GB");
  split_into_symbols(word, scratch);
  merge_symbols(scratch);
  for (const Scratch::Symbol& symbol : scratch.symbols_) {
    if (symbol.id != kNone) ids.push_back(symbol.id);
  }
}

// A byte is worth at least its share of the longest token that has it. A character that has no
// token may be dropped or fused, and so counts for nothing.
bool Bpe::needs_more_tokens(std::string_view word, int64_t room) const {
  if (std::ssize(word) <= room) return false;
  if (room < 0) return true;
  if (ignore_merges_ && vocabulary_.find(word)) return room == 0;
  const auto share = [&](uint8_t byte) { return 1.0 / longest_token_with_[byte]; };
  double tokens = 0;
  while (!word.empty()) {
    const std::string_view character = utf8::pop_front(word);
    if (vocabulary_.find(character)) {
      for (const uint8_t byte : character) tokens += share(byte);
    } else if (can_spell_in_bytes(character)) {
      tokens += share('<') * character.size();  // Each is spelled like <0xE4>.
    }
    if (tokens > room + 0.5) return true;  // The half is for rounding errors.
  }
  return false;
}

bool Bpe::can_spell_in_bytes(std::string_view character) const {
  return std::ranges::all_of(character,
                             [&](uint8_t byte) { return byte_tokens_[byte].has_value(); });
}

// As in `tokenizers`, a character with no token is dropped if there is no unknown token, and an
// unknown token stays open across fallback bytes.
void Bpe::split_into_symbols(std::string_view word, Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  symbols.clear();
  const auto add = [&](TokenId id) {
    const auto position = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, position - 1, position + 1});
  };
  bool in_unknown = false;
  while (!word.empty()) {
    const std::string_view character = utf8::pop_front(word);
    if (const std::optional<TokenId> id = vocabulary_.find(character)) {
      if (std::exchange(in_unknown, false)) add(*unknown_);
      add(*id);
    } else if (can_spell_in_bytes(character)) {
      for (const uint8_t byte : character) add(*byte_tokens_[byte]);
    } else if (unknown_) {
      if (in_unknown && !fuse_unknown_) add(*unknown_);
      in_unknown = true;
    }
  }
  if (in_unknown) add(*unknown_);
}

const Bpe::Merge* Bpe::merge_at(int32_t position, const Scratch& scratch) const {
  const auto& symbols = scratch.symbols_;
  if (position < 0) return nullptr;
  const Scratch::Symbol& left = symbols[position];
  if (left.id == kNone || left.next == std::ssize(symbols)) return nullptr;
  const Merge& merge = merges_[slot_of(left.id, symbols[left.next].id)];
  return merge.left == kNone ? nullptr : &merge;
}

void Bpe::merge_symbols(Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  auto& queue = scratch.queue_;
  const auto consider = [&](int32_t position) {
    if (const Merge* merge = merge_at(position, scratch)) {
      queue.push_back({merge->rank, position, merge->merged});
      std::ranges::push_heap(queue, std::greater());
    }
  };
  for (int32_t position = 0; position < std::ssize(symbols); ++position) consider(position);

  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const Scratch::Candidate best = queue.back();
    queue.pop_back();
    const Merge* current = merge_at(best.position, scratch);
    if (current == nullptr || current->merged != best.merged) continue;  // A neighbour went first.

    Scratch::Symbol& left = symbols[best.position];
    Scratch::Symbol& right = symbols[left.next];
    left.id = best.merged;
    left.next = right.next;
    right.id = kNone;
    if (left.next < std::ssize(symbols)) symbols[left.next].previous = best.position;
    consider(left.previous);
    consider(best.position);
  }
}

}  // namespace lockstep::text
