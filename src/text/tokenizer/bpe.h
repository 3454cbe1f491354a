#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/json/json.h"
#include "text/tokenizer/vocabulary.h"

namespace lockstep::text {

/// The "model" of tokenizer.json: byte-pair encoding of one word at a time.
class Bpe {
 public:
  /// Buffers that one caller reuses from word to word.
  class Scratch {
    friend class Bpe;

    /// A token so far, in a doubly linked list.
    struct Symbol {
      TokenId id;
      int32_t previous;
      int32_t next;
    };

    /// A merge that was possible when it was queued. The best is the least.
    struct Candidate {
      int32_t rank;
      int32_t position;
      TokenId merged;

      auto operator<=>(const Candidate&) const = default;
    };

    std::vector<Symbol> symbols_;
    std::vector<Candidate> queue_;
  };

  explicit Bpe(const Json& config);

  /// Appends the word's tokens to `ids`, in O(n log n) time.
  void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const;
  /// True only if the word must take more than `room` tokens. Encoding takes tens of bytes for each
  /// of a word's own, and this takes none.
  bool needs_more_tokens(std::string_view word, int64_t room) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr TokenId kNone = -1;

  struct Merge {
    TokenId left = kNone;
    TokenId right = kNone;
    TokenId merged = kNone;
    int32_t rank = 0;
  };

  TokenId require_token(std::string_view token) const;
  void read_merges(const Json::Array& merges);
  /// The slot that holds the pair, or the empty one where it belongs.
  size_t slot_of(TokenId left, TokenId right) const;
  bool can_spell_in_bytes(std::string_view character) const;
  void split_into_symbols(std::string_view word, Scratch& scratch) const;
  const Merge* merge_at(int32_t position, const Scratch& scratch) const;
  void merge_symbols(Scratch& scratch) const;

  Vocabulary vocabulary_;
  std::vector<Merge> merges_;                            // A hash table with linear probing.
  std::array<std::optional<TokenId>, 256> byte_tokens_;  // With byte fallback: <0x00> and so on.
  std::array<size_t, 256> longest_token_with_{};  // By byte: the size of that token's spelling.
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace lockstep::text
