#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/control/link.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {

/// What this rank knows of one rank of the job.
struct RankStatus {
  std::string name;
  bool connected = true;
  /// Set if it has missed several heartbeats.
  std::optional<Seconds> silence;
  std::optional<Stall> stall;
};

/// Says why `waiter`, which has a stall, has waited for `timeout`. It follows who waits for whom,
/// so as to name the rank at the end of the chain rather than one that is held up itself.
std::string blame(std::span<const RankStatus> ranks, int waiter, Seconds timeout);

std::string describe_silence(const std::string& name, Seconds silence);

}  // namespace lockstep::comm
