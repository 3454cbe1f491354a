#include "server/state/weight_broadcasts.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/log.h"
#include "protocol/requests/http_error.h"

namespace lockstep::server {
namespace {

using Span = std::chrono::duration<double>;

constexpr const char* kStopping = "the server is shutting down";
// For a tied head or a prediction layer, which may follow when the update is whole already.
constexpr Span kFrameGrace{1};

// Never a 5xx, after which TRL would announce a bucket that it does not broadcast again.
[[noreturn]] void refuse_broadcast(const std::string& cause) {
  throw protocol::HttpError(protocol::Status::kConflict, "{}", cause);
}

}  // namespace

void WeightBroadcasts::join(const GroupSpec& spec, const std::function<void()>& poll) {
  const auto old = groups_.find(spec.name);
  if (old != groups_.end() && old->second.spec() == spec && !old->second.has_news()) return;
  begin_anew("a trainer joined");
  groups_.erase(spec.name);
  const TrainerGroup::Patience patience{Span(options_.client_timeout),
                                        Span(options_.trainer_timeout), stopping_};
  try {
    groups_.try_emplace(spec.name, spec, patience, poll);
  } catch (const Error& error) {
    const std::string cause = fmt::format("the server cannot join the trainer's group: {}",
                                          is_stopping_ ? kStopping : error.what());
    log::warning("{}", cause);  // The trainer may be waiting in the rendezvous, and not read it.
    refuse_broadcast(cause);
  }
}

void WeightBroadcasts::leave(const std::string& group) {
  if (progress_.groups.contains(group)) settle("its group was destroyed");
  groups_.erase(group);
}

void WeightBroadcasts::lose(const std::string& group, const std::string& cause) {
  if (groups_.erase(group) == 0) return;
  log::warning("the server has left a trainer's group: {}", cause);
  last_loss_ = {group, cause};
  const bool took_part = progress_.groups.contains(group);
  if (took_part) settle(cause);
  if (took_part || groups_.empty()) end_pause();  // Otherwise it may be a living trainer's.
}

TrainerGroup& WeightBroadcasts::find(const std::string& group) {
  if (const auto found = groups_.find(group); found != groups_.end()) return found->second;
  const std::string name = Json(group).excerpt();
  if (group != last_loss_.first) refuse_broadcast(fmt::format("there is no group {}", name));
  refuse_broadcast(fmt::format("the server has left the group {}: {}", name, last_loss_.second));
}

void WeightBroadcasts::start(const std::string& group) {
  find(group);
  settle("another update began");
  progress_ = {.owner = group};
}

void WeightBroadcasts::receive(const BroadcastPart& part) {
  TrainerGroup& group = find(part.group);
  const bool is_repeated =
      part.is_framed && part.group == progress_.owner && part.bucket == progress_.last_bucket;
  if (is_repeated) return check_not_failed();

  std::exception_ptr refusal;
  const auto unless_refused = [&](const std::function<void()>& step, bool fails_update) {
    try {
      if (!refusal) step();
    } catch (const std::exception& error) {
      refusal = std::current_exception();
      if (fails_update) abandon(error.what());
    }
  };
  unless_refused([&] { admit(part); }, /*fails_update=*/false);
  unless_refused([&] { open(part, group); }, /*fails_update=*/true);
  try {
    group.receive(part.bucket, [&](std::span<const NamedTensor> tensors) {
      unless_refused([&] { update_->put(tensors); }, /*fails_update=*/true);
    });
  } catch (const CommError& error) {
    const std::string cause = is_stopping_ ? kStopping : error.what();
    if (!refusal) abandon(cause);
    lose(part.group, cause);
    refuse_broadcast(cause);
  }
  if (!refusal) return note_received(part);
  group.trim();
  std::rethrow_exception(refusal);
}

// Throws if the part does not belong to the update, and leaves the update as it is.
void WeightBroadcasts::admit(const BroadcastPart& part) {
  if (part.is_framed) {
    if (part.group != progress_.owner || progress_.has_committed)
      refuse_broadcast("no update of this group is open; POST /start_weight_update first");
    progress_.last_bucket = part.bucket;
    return check_not_failed();
  }
  if (!progress_.owner.empty() && update_) refuse_broadcast("another trainer's update is open");
  const bool is_renamed = part.version && progress_.version && part.version != progress_.version;
  const auto came_before = [&](const Bucket::Tensor& tensor) {
    return progress_.tensors.contains(tensor.name);
  };
  if (progress_.has_committed && progress_.owner.empty() && !is_renamed &&
      std::ranges::none_of(part.bucket.tensors, came_before)) {
    refuse_broadcast(
        "the update was whole without this bucket, and is over; leave out a tied head, or send "
        "between /pause_generation and /continue_generation");
  }
  if (is_renamed || progress_.has_committed || !progress_.owner.empty()) {
    settle("a bucket of another version came");
    progress_ = {};
  }
  if (part.version) progress_.version = part.version;
  check_not_failed();
  if (!update_) return;
  // Or one stage's next step could complete what another has left of this one.
  if (!progress_.groups.contains(part.group) && !part.version && !engine_.is_paused())
    refuse_broadcast("buckets from several groups need a pause or a weight_version");
  if (part.running == RunningRequests::kAbort && !progress_.has_aborted)
    refuse_broadcast("abort_all_requests must be in an update's first bucket");
}

void WeightBroadcasts::open(const BroadcastPart& part, TrainerGroup& group) {
  progress_.groups.insert(part.group);
  if (!update_) {
    update_ = engine_.begin_update({part.running, [&group] { group.check(); }});
    progress_.has_aborted = part.running == RunningRequests::kAbort;
  }
  update_->put(part.bucket.outline());
}

void WeightBroadcasts::note_received(const BroadcastPart& part) {
  for (const Bucket::Tensor& tensor : part.bucket.tensors) progress_.tensors.insert(tensor.name);
  const bool has_own_end = part.is_framed || engine_.is_paused();
  const Span limit(has_own_end ? options_.trainer_timeout : options_.client_timeout);
  progress_.idle_deadline = Deadline::after(limit);
  if (!part.is_framed) progress_.grace_deadline = Deadline::after(kFrameGrace);
  if (!has_own_end && is_whole()) commit();
}

void WeightBroadcasts::finish(const std::string& group, std::optional<bool> is_complete) {
  if (group != progress_.owner) refuse_broadcast("no update of this group is open");
  if (is_complete == false) {
    if (update_) abandon("its trainer gave it up");
    return;
  }
  is_complete&& update_ ? commit() : settle("the finish came");
  check_not_failed();
  if (!progress_.has_committed) fail<InvalidArgument>("the update is empty");
}

void WeightBroadcasts::name_version(const std::string& name) {
  if (!update_) return names_.name_current(name);
  progress_.version = name;
}

// A framed update has a start of its own, and its trainer must still learn how it ended.
void WeightBroadcasts::begin_anew(const std::string& cause) {
  settle(cause);
  if (progress_.owner.empty()) progress_ = {};
}

void WeightBroadcasts::resume() {
  const bool was_open = is_open();
  settle("the pause ended");
  engine_.resume();
  if (was_open) check_not_failed();
}

void WeightBroadcasts::check_not_failed() const {
  if (progress_.failure.empty()) return;
  const char* remedy = progress_.owner.empty() ? "/pause_generation" : "/start_weight_update";
  refuse_broadcast(fmt::format("the update failed: {}; send every tensor again after {}",
                               progress_.failure, remedy));
}

bool WeightBroadcasts::needs_tending(bool is_awaited) const {
  if (update_ && (is_stopping_ || progress_.idle_deadline.passed())) return true;
  if (is_awaited && progress_.grace_deadline.passed() && is_whole()) return true;
  return !is_stopping_ &&
         std::ranges::any_of(groups_, [](const auto& entry) { return entry.second.has_news(); });
}

void WeightBroadcasts::tend() {
  if (is_stopping_) return settle(kStopping);
  for (auto next = groups_.begin(); next != groups_.end();) {
    TrainerGroup& group = (next++)->second;
    try {
      group.check();
    } catch (const CommError& error) {
      lose(std::string(group.spec().name), error.what());
    }
  }
  if (update_ && progress_.idle_deadline.passed()) {
    const bool has_own_end = !progress_.owner.empty() || engine_.is_paused();
    settle(
        fmt::format("the trainer fell silent (--{}-timeout)", has_own_end ? "trainer" : "client"));
    end_pause();
  } else if (progress_.grace_deadline.passed() && is_whole()) {
    commit();
  }
}

void WeightBroadcasts::stop() {
  is_stopping_ = true;
  stopping_.set();
}

void WeightBroadcasts::settle(const std::string& cause) {
  if (!update_) return;
  if (is_whole()) return commit();
  abandon(fmt::format("{}, and it still lacked {}", cause, update_->describe_lacking()));
}

void WeightBroadcasts::commit() {
  try {
    names_.name_next(progress_.version, [&] { update_->commit(); });
  } catch (const Error& error) {
    abandon(error.what());
    throw;
  }
  progress_.has_committed = true;
  close();
}

void WeightBroadcasts::abandon(const std::string& cause) {
  log::warning("a broadcast of weights was abandoned: {}", cause);
  progress_.failure = cause;
  if (update_) update_->abandon(cause);
  close();
}

void WeightBroadcasts::close() {
  update_.reset();
  for (const auto& [name, group] : groups_) group.trim();
}

void WeightBroadcasts::end_pause() {
  if (update_ || is_stopping_ || !engine_.is_paused()) return;
  log::warning("the pause ends, since its trainer will not end it");
  engine_.resume();
}

}  // namespace lockstep::server
