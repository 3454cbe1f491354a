#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/mailbox.h"
#include "lockstep/engine.h"

namespace lockstep::python {

/// Requests whose outputs one thread waits for, in a way that Ctrl-C can end. Destroying it aborts
/// those that remain. All of it is for use without the GIL.
class Submission {
 public:
  /// An output, and the index of its request.
  using Arrival = std::pair<size_t, RequestOutput>;

  explicit Submission(const std::shared_ptr<Engine>& engine) : engine_(engine) {}
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;
  ~Submission();

  /// Among several requests, an InvalidArgument names the index of the bad one. With
  /// `return_errors`, that request arrives as a failed output instead.
  void submit(std::vector<Request> requests, bool return_errors);
  /// Returns nothing once all have ended. Throws EngineError if the engine has failed.
  std::optional<Arrival> next();

 private:
  std::weak_ptr<Engine> engine_;
  std::shared_ptr<Mailbox<Arrival>> arrivals_ = std::make_shared<Mailbox<Arrival>>();
  std::vector<RequestId> ids_;
  size_t running_ = 0;
};

}  // namespace lockstep::python
