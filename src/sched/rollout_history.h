#pragma once

#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/plugin/batch.h"

namespace lockstep::sched {

struct Rollout {
  std::optional<int64_t> seed;  ///< A greedy one has none.
  std::vector<TokenId> tokens;
};

/// The last outputs for each prompt, as bare tokens and within a fixed budget.
///
/// An epoch visits all prompts before one comes back. If they outgrow the budget, dropping the
/// oldest would drop each before its return. So a prompt's hash decides how long it may stay, and
/// the same share of the prompts is found in each epoch.
class RolloutHistory {
 public:
  static constexpr size_t kMostRollouts = 16;   ///< Of one prompt,
  static constexpr size_t kMostTokens = 32768;  ///< and of these together.

  explicit RolloutHistory(int64_t budget_bytes = int64_t{16} << 20) : budget_(budget_bytes) {}

  /// It replaces a rollout with the same seed. `prompt` is a hash.
  void add(uint64_t prompt, std::optional<int64_t> seed, std::span<const TokenId> tokens);
  /// The oldest first. They last until the next add().
  std::span<const Rollout> find(uint64_t prompt) const;
  int64_t bytes() const { return bytes_; }

 private:
  struct Entry {
    std::vector<Rollout> rollouts;
    int64_t expiry = 0;

    size_t tokens() const;
    int64_t bytes() const;
  };

  int64_t stay_of(uint64_t prompt) const;
  Entry take(uint64_t prompt);

  int64_t budget_;
  int64_t bytes_ = 0;
  int64_t now_ = 0;  // Time is measured in the bytes that have been added.
  std::unordered_map<uint64_t, Entry> entries_;
  std::set<std::pair<int64_t, uint64_t>> by_expiry_;
};

}  // namespace lockstep::sched
