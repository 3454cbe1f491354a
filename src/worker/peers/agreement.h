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

/// An error that ends a call on every rank, but not the job.
struct Refusal {
  enum class Kind : uint8_t { kInvalidArgument, kModel, kNotServing, kComm };

  Kind kind = Kind::kInvalidArgument;
  std::string cause;

  [[noreturn]] void raise() const;
};

/// Runs a step, and returns what it threw of the errors that Refusal has kinds for. Catching
/// CommError is safe: if the job itself has failed, the next collective throws it again.
std::optional<Refusal> attempt(const std::function<void()>& step);

/// The first member's refusal, if any has one. A CommError is chosen last, since it may only be a
/// consequence of another member's refusal.
std::optional<Refusal> first_refusal(comm::Group& group, const std::optional<Refusal>& own);

/// Runs a step on every member. If any is refused, all throw that error, so the user sees the cause
/// and its kind whichever rank met it.
void run_together(comm::Group& group, const std::function<void()>& step);

/// For a step whose refusal would leave this rank in another state than its peers.
void do_or_fail_job(std::string_view what, const std::function<void()>& step);

/// Throws on all members unless those that pass a text pass the same one. `what` completes the
/// error message "the ranks ...", as in "made different calls".
void require_same(comm::Group& group, const std::optional<std::string>& own, std::string_view what);

}  // namespace lockstep::worker
