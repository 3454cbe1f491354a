#include "server/state/control_turns.h"

#include <algorithm>

namespace lockstep::server {

void ControlTurns::Lane::run(Task work, Done done) {
  turns.waiting_.push_back({this, std::move(work), std::move(done)});
  turns.start_next();
}

int64_t ControlTurns::waiting() const {
  return std::ssize(waiting_) - std::ranges::count(waiting_, &parts_, &Call::lane);
}

bool ControlTurns::may_run(const Call& call) const {
  if (!broadcasts_.is_open()) return !uploads_.is_open();
  return call.lane == &broadcast_calls_ || (call.lane == &pauses_ && engine_.is_paused());
}

void ControlTurns::start_next() {
  if (!pool_.is_idle()) return;
  auto next = std::ranges::find(waiting_, &parts_, &Call::lane);
  if (next == waiting_.end())
    next = std::ranges::find_if(waiting_, [this](const Call& call) { return may_run(call); });
  if (next == waiting_.end()) return;
  Call call = std::move(*next);
  waiting_.erase(next);
  pool_.run(std::move(call.work),
            [this, reply = std::move(call.done)](const std::exception_ptr& error) {
              reply(error);
              start_next();
            });
}

}  // namespace lockstep::server
