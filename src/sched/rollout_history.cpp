#include "sched/rollout_history.h"

#include <algorithm>

namespace lockstep::sched {
namespace {

// What the containers and the allocator add, roughly.
constexpr int64_t kBytesPerPrompt = 160;
constexpr int64_t kBytesPerRollout = 2 * sizeof(Rollout) + 16;

int64_t rollout_bytes(size_t rollouts, size_t tokens) {
  return static_cast<int64_t>(rollouts * kBytesPerRollout + tokens * sizeof(TokenId));
}

}  // namespace

size_t RolloutHistory::Entry::tokens() const {
  size_t count = 0;
  for (const Rollout& rollout : rollouts) count += rollout.tokens.size();
  return count;
}

int64_t RolloutHistory::Entry::bytes() const {
  return kBytesPerPrompt + rollout_bytes(rollouts.size(), tokens());
}

// One prompt in n may stay for n budgets or longer. The limit lets a new data set push out an old.
int64_t RolloutHistory::stay_of(uint64_t prompt) const {
  constexpr double kMostBudgets = 64;
  const double share = std::max(static_cast<double>(prompt) * 0x1p-64, 1 / kMostBudgets);
  return static_cast<int64_t>(static_cast<double>(budget_) / share);
}

RolloutHistory::Entry RolloutHistory::take(uint64_t prompt) {
  auto node = entries_.extract(prompt);
  if (node.empty()) return {};
  by_expiry_.erase({node.mapped().expiry, prompt});
  bytes_ -= node.mapped().bytes();
  return std::move(node.mapped());
}

void RolloutHistory::add(uint64_t prompt, std::optional<int64_t> seed,
                         std::span<const TokenId> tokens) {
  tokens = tokens.first(std::min(tokens.size(), kMostTokens));
  Entry entry = take(prompt);
  std::erase_if(entry.rollouts, [&](const Rollout& earlier) { return earlier.seed == seed; });
  while (entry.rollouts.size() >= kMostRollouts || entry.tokens() + tokens.size() > kMostTokens)
    entry.rollouts.erase(entry.rollouts.begin());
  entry.rollouts.push_back({seed, {tokens.begin(), tokens.end()}});

  now_ += rollout_bytes(1, tokens.size());
  entry.expiry = now_ + stay_of(prompt);
  bytes_ += entry.bytes();
  by_expiry_.emplace(entry.expiry, prompt);
  entries_.emplace(prompt, std::move(entry));
  while (bytes_ > budget_) take(by_expiry_.begin()->second);
}

std::span<const Rollout> RolloutHistory::find(uint64_t prompt) const {
  const auto found = entries_.find(prompt);
  if (found == entries_.end()) return {};
  return found->second.rollouts;
}

}  // namespace lockstep::sched
