#pragma once

#include <bitset>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json/json.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/vocabulary.h"
#include "text/unicode/regex.h"

namespace lockstep::text {

struct AddedToken {
  TokenId id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   ///< Looked for after normalisation, not before.
  bool single_word = false;  ///< Not next to a letter or digit.
  bool lstrip = false;       ///< Swallows the white space before it.
  bool rstrip = false;
};

/// Finds tokens in text: the leftmost, and of those the longest.
class TokenMatcher {
 public:
  using TokenSink = std::function<void(TokenId)>;

  void add(const AddedToken& token);
  /// Passes on the tokens and the pieces between them, in order.
  void split(Piece piece, const PreTokenizer::Sink& pieces, const TokenSink& tokens) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    const AddedToken* token = nullptr;
  };

  const AddedToken* longest_prefix(std::string_view text) const;
  bool touches_word(std::string_view text, size_t begin, size_t end) const;

  std::vector<Node> trie_{1};
  std::bitset<256> first_bytes_;
  std::optional<Regex> word_character_;
};

/// The tokens that are cut out of the text before BPE sees it, such as <|im_start|>.
class AddedTokens {
 public:
  /// `entries` is a list as in the "added_tokens" of tokenizer.json.
  AddedTokens(const Json::Array& entries, const Vocabulary& vocabulary,
              const Normalizer& normalizer);
  AddedTokens(const AddedTokens&) = delete;
  AddedTokens& operator=(const AddedTokens&) = delete;

  const AddedToken* find(TokenId id) const;
  const TokenMatcher& in_raw_text() const { return raw_; }
  const TokenMatcher& in_normalized_text() const { return normalized_; }

 private:
  std::unordered_map<TokenId, AddedToken> tokens_;  // The matchers point into it.
  TokenMatcher raw_;
  TokenMatcher normalized_;
};

}  // namespace lockstep::text
