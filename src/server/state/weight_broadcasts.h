#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "server/broadcast/trainer_group.h"
#include "server/state/server_options.h"
#include "server/state/version_names.h"

namespace lockstep::server {

/// One call's part of a broadcast update.
struct BroadcastPart {
  std::string group;
  Bucket bucket;
  /// vLLM's routes put their parts between a start and a finish. SGLang's have only the pause.
  bool is_framed = false;
  std::optional<std::string> version;
  RunningRequests running = RunningRequests::kFinish;
};

/// The groups of trainers, and the weight update that their buckets make up. No bucket is marked as
/// the last, so an update commits only if it has every tensor or its trainer vouches for it. See
/// docs/reference/broadcasts.md.
///
/// It is the control thread's; the event loop may look at it while that is idle.
class WeightBroadcasts {
 public:
  WeightBroadcasts(Engine& engine, VersionNames& names, const ServerOptions& options)
      : engine_(engine), names_(names), options_(options) {}

  /// Replaces any other group of that name. `poll` is as in TrainerGroup.
  void join(const GroupSpec& spec, const std::function<void()>& poll);
  void leave(const std::string& group);
  /// Leaves a group that has failed, and ends the update and the pause that nobody else would end.
  void lose(const std::string& group, const std::string& cause);

  void start(const std::string& group);
  /// Takes the whole bucket even if it then refuses it, since the trainer waits in its broadcast.
  void receive(const BroadcastPart& part);
  /// `is_complete` is the trainer's word on whether it has sent all that it meant to.
  void finish(const std::string& group, std::optional<bool> is_complete);
  void name_version(const std::string& name);

  /// Before a pause: what comes next is a new update.
  void begin_anew(const std::string& cause);
  /// Commits the open update if it is whole, or else abandons it and throws, having resumed anyway.
  void resume();

  bool is_open() const { return update_.has_value(); }
  /// Whether tend() has work. `is_awaited` says that another control call waits for the update.
  bool needs_tending(bool is_awaited) const;
  /// Deals with trainers that have died or fallen silent.
  void tend();
  /// Ends all waits for trainers. Any thread may call it.
  void stop();

 private:
  /// What is known of the latest update, whether it is open or over.
  struct Progress {
    std::string owner;  ///< The group that started it, if it is framed.
    std::set<std::string> groups;
    std::set<std::string> tensors;
    std::optional<std::string> version;
    std::optional<Bucket> last_bucket;
    std::string failure;  ///< The rest of a failed update must not pass for the start of another.
    bool has_aborted = false;
    bool has_committed = false;
    Deadline idle_deadline = Deadline::never();
    Deadline grace_deadline = Deadline::never();
  };

  TrainerGroup& find(const std::string& group);
  void admit(const BroadcastPart& part);
  void open(const BroadcastPart& part, TrainerGroup& group);
  void note_received(const BroadcastPart& part);
  void check_not_failed() const;
  bool is_whole() const { return update_ && update_->describe_lacking().empty(); }
  void settle(const std::string& cause);
  void commit();
  void abandon(const std::string& cause);
  void close();
  void end_pause();

  Engine& engine_;
  VersionNames& names_;
  const ServerOptions& options_;
  net::Event stopping_;
  std::atomic<bool> is_stopping_ = false;
  std::map<std::string, TrainerGroup> groups_;
  std::pair<std::string, std::string> last_loss_;  // A group's name, and the cause.
  std::optional<WeightUpdate> update_;
  Progress progress_;
};

}  // namespace lockstep::server
