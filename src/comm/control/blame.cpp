#include "comm/control/blame.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

namespace lockstep::comm {
namespace {

std::string describe_waits(std::span<const RankStatus> ranks, std::span<const int> chain) {
  std::vector<std::string> waits;
  for (const int rank : chain) {
    const Stall& stall = *ranks[rank].stall;
    waits.push_back(
        fmt::format("rank {} waits for rank {} in {}", rank, stall.awaited, stall.call));
  }
  return fmt::format("{}", fmt::join(waits, "; "));
}

std::string describe_absence(std::span<const RankStatus> ranks, int waiter, int absent) {
  // Every rank connects to rank 0 first, so only rank 0 knows of all who are missing.
  if (waiter != 0) return ranks[absent].name;
  std::vector<std::string> names;
  for (const RankStatus& rank : ranks) {
    if (!rank.connected) names.push_back(rank.name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

std::string blame(std::span<const RankStatus> ranks, int waiter, Seconds timeout) {
  std::vector<int> chain = {waiter};
  int culprit = ranks[waiter].stall->awaited;
  while (ranks[culprit].stall && !ranks[culprit].silence) {
    if (std::ranges::count(chain, culprit) > 0) {
      return fmt::format("the ranks have been in a deadlock for {} s: {}", timeout.count(),
                         describe_waits(ranks, chain));
    }
    chain.push_back(culprit);
    culprit = ranks[culprit].stall->awaited;
  }

  const RankStatus& status = ranks[culprit];
  if (!status.connected) {
    return fmt::format("{} did not connect within {} s", describe_absence(ranks, waiter, culprit),
                       timeout.count());
  }
  if (status.silence) return describe_silence(status.name, *status.silence);
  return fmt::format("{} is alive but did not come within {} s: {}", status.name, timeout.count(),
                     describe_waits(ranks, chain));
}

std::string describe_silence(const std::string& name, Seconds silence) {
  return fmt::format("{} is stopped or cut off: it has been silent for {:.1f} s", name,
                     silence.count());
}

}  // namespace lockstep::comm
