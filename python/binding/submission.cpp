#include "binding/submission.h"

#include "base/deadline.h"
#include "base/error.h"
#include "binding/interpreter.h"

namespace lockstep::python {

Submission::~Submission() {
  const std::shared_ptr<Engine> engine = engine_.lock();
  if (running_ == 0 || !engine) return;
  for (const RequestId id : ids_) engine->abort(id);
}

void Submission::submit(std::vector<Request> requests, bool return_errors) {
  const std::shared_ptr<Engine> engine(engine_);
  Deadline next_poll = Deadline::after(kPollInterval);
  for (size_t index = 0; index < requests.size(); ++index) {
    const auto deliver = [index, arrivals = arrivals_](RequestOutput output) {
      arrivals->push({index, std::move(output)});
    };
    try {
      ids_.push_back(engine->submit(std::move(requests[index]), deliver));
    } catch (const InvalidArgument& error) {
      if (!return_errors && requests.size() == 1) throw;
      if (!return_errors) fail<InvalidArgument>("request {}: {}", index, error.what());
      deliver({.status = RequestStatus::kFailed, .error = error.what()});
    }
    ++running_;
    if (next_poll.passed()) {
      poll_signals();
      next_poll = Deadline::after(kPollInterval);
    }
  }
}

std::optional<Submission::Arrival> Submission::next() {
  if (running_ == 0) return std::nullopt;
  std::optional<Arrival> arrival;
  while (!(arrival = arrivals_->pop_within(kPollInterval))) poll_signals();
  const RequestOutput& output = arrival->second;
  if (output.status != RequestStatus::kRunning) --running_;
  if (output.status == RequestStatus::kEngineFailed) throw EngineError(output.error);
  return arrival;
}

}  // namespace lockstep::python
