#pragma once

#include <functional>
#include <vector>

#include "base/wire.h"
#include "lockstep/comm/group.h"

namespace lockstep::worker {

/// Every member's value, in rank order.
template <typename T>
std::vector<T> all_gather_value(comm::Group& group, const T& value) {
  std::vector<T> values;
  for (const std::string& bytes : group.all_gather_bytes(wire::encode(value))) {
    values.push_back(wire::decode<T>(bytes));
  }
  return values;
}

/// Runs a local step of the start-up on every member. If it throws InvalidArgument or ModelError on
/// any, all throw the first member's, so the user sees the cause and its kind whichever rank met
/// it.
void run_together(comm::Group& group, const std::function<void()>& step);

}  // namespace lockstep::worker
