#pragma once

#include <deque>

#include "server/http/event_loop.h"
#include "server/state/weight_uploads.h"

namespace lockstep::server {

/// Runs control calls one at a time, in the order of their arrival. An update that comes in parts
/// has the turn until it ends, so meanwhile only those parts run. For the event loop's thread.
class ControlTurns {
 public:
  /// The pool has one thread.
  ControlTurns(WorkerPool& pool, const WeightUploads& uploads) : pool_(pool), uploads_(uploads) {}

  Executor& calls() { return calls_; }
  /// For what adds to an open update, or ends it.
  Executor& parts() { return parts_; }
  int64_t waiting() const { return std::ssize(calls_.waiting); }

 private:
  struct Lane final : Executor {
    explicit Lane(ControlTurns& owner) : turns(owner) {}
    void run(Task work, Done done) override;

    ControlTurns& turns;
    std::deque<std::pair<Task, Done>> waiting;
  };

  void start_next();

  WorkerPool& pool_;
  const WeightUploads& uploads_;
  Lane calls_{*this};
  Lane parts_{*this};
};

}  // namespace lockstep::server
