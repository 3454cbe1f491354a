#include "comm/control/channel.h"

#include <algorithm>

#include "comm/control/watcher.h"
#include "lockstep/error.h"

namespace lockstep::comm {

void Channel::Wait::on(int member) {
  const auto lock = channel_.watcher_->lock();
  if (!begun_) channel_.waiting_ = Waiting{.since = Clock::now()};
  begun_ = true;
  channel_.waiting_->member = member;
}

void Channel::Wait::end() {
  const auto lock = channel_.watcher_->lock();
  channel_.waiting_.reset();
}

Channel::Channel(std::shared_ptr<Watcher> watcher, Id id, Patience patience,
                 std::function<std::string()> activity)
    : watcher_(std::move(watcher)),
      id_(std::move(id)),
      rank_(member_of(watcher_->rank())),
      patience_(patience),
      activity_(std::move(activity)),
      left_(id_.ranks.size()),
      progress_(id_.ranks.size()) {
  watcher_->attach(*this);
}

Channel::~Channel() {
  leave();
  watcher_->detach(*this);
}

std::string Channel::describe(int member) const { return watcher_->describe(id_.ranks[member]); }

void Channel::set_hooks(Hooks hooks) {
  const auto lock = watcher_->lock();
  hooks_ = std::move(hooks);
  if (stopped_ && hooks_.abort) hooks_.abort();
}

void Channel::throw_if_stopped() const {
  if (stopped_) throw CommError(reason_);
}

void Channel::stop(const std::string& reason) {
  leave();
  const auto lock = watcher_->lock();
  interrupt(reason);
}

void Channel::leave() {
  if (id_.index > 0) watcher_->announce_leaving(*this);
}

void Channel::interrupt(const std::string& reason) {
  if (stopped_) return;
  reason_ = reason;
  stopped_ = true;
  if (hooks_.wake) hooks_.wake();
  if (hooks_.abort) hooks_.abort();
}

void Channel::note_departure(int member) {
  left_[member] = true;
  // A wait without a deadline gets one now, in case its transport never notices.
  if (waiting_ && waiting_->member == member) waiting_->since = Clock::now();
  if (hooks_.wake) hooks_.wake();
}

bool Channel::has_deadline() const {
  return waiting_ && (patience_ == Patience::kTimeout || left_[waiting_->member]);
}

Stall Channel::stall() const { return {activity_(), id_.ranks[waiting_->member]}; }

int Channel::member_of(int world_rank) const {
  const auto found = std::ranges::find(id_.ranks, world_rank);
  return found == id_.ranks.end() ? -1 : static_cast<int>(found - id_.ranks.begin());
}

}  // namespace lockstep::comm
