#pragma once

#include <deque>

#include "server/http/event_loop.h"
#include "server/state/weight_broadcasts.h"
#include "server/state/weight_uploads.h"

namespace lockstep::server {

/// Runs control calls one at a time, in the order of their arrival. An update that comes in parts
/// has the turn until it ends, so meanwhile only what belongs to it runs. For the event loop's
/// thread.
class ControlTurns {
 public:
  /// The pool has one thread.
  ControlTurns(WorkerPool& pool, const Engine& engine, const WeightUploads& uploads,
               const WeightBroadcasts& broadcasts)
      : pool_(pool), engine_(engine), uploads_(uploads), broadcasts_(broadcasts) {}

  Executor& calls() { return calls_; }
  /// For what adds to an open upload, or ends an update. It never waits for one.
  Executor& parts() { return parts_; }
  /// For what does not wait for an open broadcast.
  Executor& broadcasts() { return broadcast_calls_; }
  /// For what begins or ends a pause, and so ends a broadcast that the pause bounds.
  Executor& pauses() { return pauses_; }
  int64_t waiting() const;

 private:
  struct Lane final : Executor {
    explicit Lane(ControlTurns& owner) : turns(owner) {}
    void run(Task work, Done done) override;

    ControlTurns& turns;
  };

  struct Call {
    const Lane* lane;
    Task work;
    Executor::Done done;
  };

  bool may_run(const Call& call) const;
  void start_next();

  WorkerPool& pool_;
  const Engine& engine_;
  const WeightUploads& uploads_;
  const WeightBroadcasts& broadcasts_;
  Lane calls_{*this};
  Lane parts_{*this};
  Lane broadcast_calls_{*this};
  Lane pauses_{*this};
  std::deque<Call> waiting_;
};

}  // namespace lockstep::server
