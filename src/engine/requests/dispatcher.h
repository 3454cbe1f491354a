#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "engine/processes/rank_life.h"
#include "engine/requests/replica_router.h"
#include "lockstep/engine.h"

namespace lockstep::engine {

/// Tracks one driver's requests, and decides which of them run before a control call and which
/// after it. Every request that it takes gets a last output. Any thread may call any method.
class Dispatcher {
 public:
  Dispatcher(DriverPort& port, ReplicaRouter::Room room, std::optional<sched::StepCosts> costs);

  RequestId submit(worker::Submit request, OutputCallback on_output);
  void abort(RequestId id);
  EngineStats stats() const;
  worker::Status status() const;
  /// Null unless that adapter is loaded, from a folder.
  std::shared_ptr<const worker::AdapterOrigin> origin_of(const std::string& adapter) const;
  /// Throws EngineError once the engine has ended.
  void check_health() const;
  void check_serving() const;

  /// Waits for the sole right to make control calls, and holds new requests back. It then finishes,
  /// aborts or keeps the earlier requests, as the options say. If `adapter` is given, only the
  /// requests that use it are finished or aborted.
  void begin_turn(const ControlOptions& options, const std::string& adapter = "");
  /// Within a turn. Throws the call's refusal.
  worker::Outcome call(const worker::LocalCall& call);
  void end_turn();

  /// The delivery thread's loop, which passes the replicas' outputs to the callbacks. When the
  /// reports end, it fails the requests that remain.
  void deliver_reports(const std::function<std::optional<std::string>()>& explain_failure);
  /// Refuses further calls, and sends the waiting requests to the replicas, which abort them. It
  /// returns once no sample is between two replicas.
  void close();
  /// Throws InvalidArgument in an output callback.
  void check_not_delivering() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Pending {
    OutputCallback on_output;
    std::string lora;

    bool is_concerned_by(const std::string& adapter) const {
      return adapter.empty() || lora == adapter;
    }
  };

  void check_usable() const;
  std::string why_not_serving() const;
  void wait(Lock& lock, const ControlOptions& options, const std::function<bool()>& is_ready);
  void abort_from(RequestId first, RequestId end, const std::string& error,
                  const std::string& adapter = "");
  RequestId first_pending(RequestId from, const std::string& adapter) const;
  void deliver(RequestOutput output);

  DriverPort& port_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  ReplicaRouter router_;
  std::map<RequestId, Pending> pending_;
  std::vector<EngineStats> replica_stats_;
  RequestId next_id_ = 1;
  worker::Status status_;
  std::string cause_of_loss_;              // Of the missing weights, if a failed update lost them.
  std::set<std::thread::id> turn_owners_;  // An open update may be handed from thread to thread.
  RequestId first_held_ = 0;
  std::thread::id delivery_thread_;
  bool have_reports_ended_ = false;
  std::optional<std::string> end_;  // Why no more calls are taken.
};

}  // namespace lockstep::engine
