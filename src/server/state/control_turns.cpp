#include "server/state/control_turns.h"

namespace lockstep::server {

void ControlTurns::Lane::run(Task work, Done done) {
  waiting.emplace_back(std::move(work), std::move(done));
  turns.start_next();
}

void ControlTurns::start_next() {
  if (!pool_.is_idle()) return;
  auto& waiting = (uploads_.is_open() || !parts_.waiting.empty() ? parts_ : calls_).waiting;
  if (waiting.empty()) return;
  auto [work, done] = std::move(waiting.front());
  waiting.pop_front();
  pool_.run(std::move(work), [this, reply = std::move(done)](const std::exception_ptr& error) {
    reply(error);
    start_next();
  });
}

}  // namespace lockstep::server
