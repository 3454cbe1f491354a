#pragma once

#include <functional>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "worker/peers/messages.h"

namespace lockstep::engine {

/// Holds requests back until a replica has room, and then hands each to the least busy one. No
/// replica is left with a backlog while another idles. It does no I/O and takes no lock.
class ReplicaRouter {
 public:
  struct Room {
    int64_t samples = 0;
    int64_t prompt_tokens = 0;
  };

  using Send = std::function<void(int replica, worker::Command)>;

  ReplicaRouter(int replicas, Room room, Send send)
      : room_(room), send_(std::move(send)), loads_(replicas) {}

  /// Ids must rise.
  void submit(worker::Submit request);
  /// A request that still waits is sent too, so that every output comes from a replica.
  void abort(const worker::Abort& abort);
  /// Requests from this id on keep waiting, whatever the room, until it is called without one.
  void hold_from(std::optional<RequestId> id);
  void send_all_waiting();
  void take_report(const worker::Report& report);

  std::vector<int64_t> requests_per_replica() const;
  /// Those that wait here too.
  int64_t unfinished_samples() const;

 private:
  struct Load {
    int64_t requests = 0;  // These three count from the start.
    int64_t samples = 0;
    int64_t ended_samples = 0;
    int64_t prompt_tokens = 0;

    int64_t live_samples() const { return samples - ended_samples; }
  };

  struct Sent {
    int replica = 0;
    int64_t prompt_tokens = 0;
  };

  using Waiting = std::map<RequestId, worker::Submit>;

  bool has_room(const Load& load) const;
  int replica_for(const worker::Submit& request) const;
  void send(Waiting::iterator request);
  void fill_replicas();

  Room room_;
  Send send_;
  std::vector<Load> loads_;
  Waiting waiting_;
  std::set<std::pair<int64_t, RequestId>> queue_;  // The same, by priority and then by arrival.
  std::optional<RequestId> first_held_;
  std::unordered_map<RequestId, Sent> sent_;
};

}  // namespace lockstep::engine
