#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/plugin/batch.h"

namespace lockstep::sched {

/// The end of a text, in the forms in which a DraftIndex looks it up.
class DraftContext {
 public:
  static constexpr std::array kLengths{1, 2, 3, 6, 12};
  /// The strongest match is of the whole output, with one that had the same random numbers.
  static constexpr int kMatches = kLengths.size() + 1;

  /// The start of a prompt.
  DraftContext() = default;
  /// The start of a sample's output. A greedy one has no seed.
  DraftContext(std::span<const TokenId> prompt, std::optional<int64_t> seed);

  void append(TokenId token);
  /// One for each match, the weakest first. A match that cannot be made has the key 0.
  std::array<uint32_t, kMatches> keys() const;

 private:
  std::array<TokenId, kLengths.back()> last_{};  // The newest first.
  int known_ = 0;
  std::optional<uint64_t> output_hash_;
};

struct Guess {
  static constexpr int kAgreements = 5;
  static constexpr int kKinds = DraftContext::kMatches * kAgreements;

  TokenId token = kNoToken;
  int kind = 0;  ///< How long the match was, and how well its sources agreed.
};

/// What followed each n-gram in some texts. Adding a token and guessing one take constant time.
class DraftIndex {
 public:
  /// It starts anew when it is full, which takes about 90,000 tokens.
  static constexpr size_t kMostSlots = size_t{1} << 20;

  /// Makes it full sooner, at that power of two. If it is larger now, it starts anew.
  void limit_slots(size_t slots);
  /// Adds the tokens that follow the context, and moves that past them.
  void add(DraftContext& context, std::span<const TokenId> tokens);
  /// What mostly followed the strongest match, if there is any.
  Guess guess(const DraftContext& context) const;
  size_t slots() const { return slots_.size(); }

 private:
  struct Slot {
    uint32_t key = 0;  // Two n-grams with one key only make a worse guess.
    TokenId token = kNoToken;
    uint16_t lead = 0;  // Of that token, in Boyer and Moore's majority vote.
    uint16_t votes = 0;

    void vote(TokenId choice);
    int agreement() const;
  };

  size_t place_of(uint32_t key) const;
  void make_room();

  std::vector<Slot> slots_ = std::vector<Slot>(64);  // Open addressing, and at most half full.
  size_t used_ = 0;
  size_t most_slots_ = kMostSlots;
};

}  // namespace lockstep::sched
