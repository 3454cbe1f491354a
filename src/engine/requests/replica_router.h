#pragma once

#include <functional>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "engine/requests/prefix_index.h"
#include "engine/requests/split_requests.h"
#include "worker/peers/messages.h"

namespace lockstep::engine {

/// Holds requests back until a replica has room, and then hands each to the least busy one. No
/// replica is left with a backlog while another idles. A request that goes on from a prefix of its
/// own, as a conversation's next turn does, follows that prefix. When a replica idles all the
/// same, it asks a busy one for samples. It does no I/O and takes no lock.
class ReplicaRouter {
 public:
  struct Room {
    int64_t samples = 0;
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;  ///< Of the prefix cache, or 0 if that is off.
  };

  using Send = std::function<void(int replica, worker::Command)>;

  /// Without `costs`, no sample moves.
  ReplicaRouter(int replicas, Room room, Send send, std::optional<sched::StepCosts> costs = {});

  /// Ids must rise.
  void submit(worker::Submit request);
  /// A request that still waits is sent too, so that every output comes from a replica.
  void abort(const worker::Abort& abort);
  /// Requests from this id on keep waiting, whatever the room, until it is called without one.
  void hold_from(std::optional<RequestId> id);
  /// Sends all that wait, and asks for no more samples.
  void close();
  /// Whether some samples may be between two replicas.
  bool awaits_samples() const;
  /// Returns the outputs for the requests' callers.
  std::vector<RequestOutput> take_report(worker::Report report);

  std::vector<int64_t> requests_per_replica() const;
  /// Those that wait here too.
  int64_t unfinished_samples() const;

 private:
  struct Load {
    int64_t requests = 0;  // These three count from the start.
    int64_t samples = 0;
    int64_t ended_samples = 0;
    int64_t prompt_tokens = 0;
    int64_t steps = 0;
    int64_t next_ask = 0;  // It is not asked for samples before this step.
    bool is_asked = false;

    int64_t live_samples() const { return samples - ended_samples; }
  };

  struct Sent {
    int replica = 0;
    int64_t prompt_tokens = 0;
    PrefixIndex::Tip prompt_tip;
    std::map<int, PrefixIndex::Tip> sample_tips;
    std::optional<std::string> abort_error;
  };

  struct Choice {
    int replica = 0;
    bool can_take_it = false;
  };

  using Waiting = std::map<RequestId, worker::Submit>;

  bool has_room(const Load& load, int batches = 1) const;
  auto busyness(const Load& load) const;
  const PrefixIndex::Path& path_of(const worker::Submit& request);
  std::optional<int> holder_of_own_prefix(const worker::Submit& request);
  Choice choose(const worker::Submit& request);
  void note_tokens(const RequestOutput& output);
  bool is_held(RequestId id) const { return first_held_ && id >= *first_held_; }
  Sent& note_sent(const worker::Submit& request, int replica, int64_t samples);
  void send(Waiting::iterator request);
  void fill_replicas();
  void ask_for_samples();
  void pass_on(std::vector<worker::Handover> handovers, int giver);

  Room room_;
  Send send_;
  std::optional<sched::StepCosts> costs_;
  std::vector<Load> loads_;
  std::vector<PrefixIndex> indexes_;  // By replica, unless there is nothing to choose or to gain.
  std::pair<RequestId, PrefixIndex::Path>
      last_path_;  // The first that waits is tried again and again.
  Waiting waiting_;
  int64_t waiting_samples_ = 0;
  std::set<std::pair<int64_t, RequestId>> queue_;  // Those not held, by priority and by arrival.
  std::optional<RequestId> first_held_;
  std::unordered_map<RequestId, Sent> sent_;  // By part.
  SplitRequests splits_;
};

}  // namespace lockstep::engine
