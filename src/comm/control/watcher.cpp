#include "comm/control/watcher.h"

#include <sys/socket.h>

#include <algorithm>

#include "base/error.h"
#include "base/os/host.h"
#include "base/os/log.h"
#include "base/os/thread.h"
#include "comm/control/blame.h"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;

/// Short enough for a failure to be reported within two seconds whatever happens.
constexpr auto kGrace = 1s;
constexpr size_t kMaxCauseBytes = 1 << 16;

Clock::duration beat_interval_for(double timeout_seconds) {
  return std::clamp<Clock::duration>(to_clock(Seconds(timeout_seconds / 10)), 1ms, 1s);
}

std::string host_name() {
  char name[256] = "";
  ::gethostname(name, sizeof name - 1);
  return name;
}

std::string name_of(const Hello& hello) {
  return fmt::format("rank {} (pid {} on {})", hello.rank, hello.pid, hello.host);
}

}  // namespace

Watcher::Watcher(const WorldOptions& options)
    : self_{0,
            options.rank,
            options.size,
            ::getpid(),
            host_name(),
            options.timeout.count(),
            visible_devices_hash()},
      timeout_(to_clock(options.timeout)),
      warn_after_(to_clock(options.warn_after)),
      on_failure_(options.on_failure),
      peers_(options.size),
      beat_interval_(beat_interval_for(self_.timeout_seconds)),
      next_check_(Clock::now()) {
  for (int other = 0; other < size(); ++other) peers_[other].name = fmt::format("rank {}", other);
  peers_[rank()].name = name_of(self_);
  peers_[rank()].local = true;
  if (size() == 1) return;
  wake_.emplace();
  thread_ = start_thread("lockstep-watch", [this] { run(); });
}

Watcher::~Watcher() { close(""); }

void Watcher::add_peer(const Hello& hello, Link link) {
  const auto held = lock();
  if (end_) {
    if (failure_) link.send(Failure{*failure_});
    throw CommError(*end_);
  }
  Peer& peer = peers_[hello.rank];
  peer.state = Peer::State::kConnected;
  peer.name = name_of(hello);
  peer.local = net::is_local(link.socket());
  peer.sees_same_devices = peer.local && hello.visible_devices == self_.visible_devices;
  peer.process = PeerProcess(link.socket());
  peer.link = std::move(link);
  peer.last_heard = Clock::now();
  beat_interval_ = std::min(beat_interval_, beat_interval_for(hello.timeout_seconds));
  next_beat_ = std::min(next_beat_, peer.last_heard + beat_interval_);
  unread_.push_back(hello.rank);
  wake_->set();
}

bool Watcher::has_met(int rank) const {
  const auto held = lock();
  return rank == self_.rank || peers_[rank].state != Peer::State::kAbsent;
}

bool Watcher::is_local(int rank) const {
  const auto held = lock();
  return peers_[rank].local;
}

std::vector<int> Watcher::local_ranks() const {
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (is_local(other)) ranks.push_back(other);
  }
  return ranks;
}

int Watcher::device_index() const {
  const auto held = lock();
  return std::ranges::count(std::span(peers_).first(rank()), true, &Peer::sees_same_devices);
}

std::string Watcher::describe(int rank) const {
  const auto held = lock();
  return peers_[rank].name;
}

void Watcher::fail(const std::string& cause) {
  {
    const auto held = lock();
    if (failure_ || closing_) return;
    failure_ = cause;
    // Every rank passes the failure on. So on each link, its cause arrives before any symptom, such
    // as a closed connection.
    for (int other = 0; other < size(); ++other) {
      send(other, Failure{cause.substr(0, kMaxCauseBytes)});
    }
    stop_channels(cause);
  }
  if (on_failure_) on_failure_(cause);
}

std::optional<std::string> Watcher::failure() const {
  const auto held = lock();
  return failure_;
}

void Watcher::await_cause(const Channel& channel, std::optional<int> member) {
  auto held = lock();
  changed_.wait_for(held, kGrace,
                    [&] { return channel.stopped() || (member && channel.has_left(*member)); });
}

void Watcher::begin_closing() {
  const auto held = lock();
  closing_ = true;
}

void Watcher::close(const std::string& reason) {
  std::thread thread;
  {
    const auto held = lock();
    closing_ = true;
    stop_channels(reason);
    thread = std::move(thread_);
    if (!thread.joinable()) return;
    closed_ = true;
    wake_->set();
  }
  thread.join();

  const auto held = lock();
  for (int other = 0; other < size(); ++other) {
    send(other, Goodbye{});
    peers_[other].disconnect();
    peers_[other].parcels.clear();
  }
  wake_.reset();
}

void Watcher::Peer::disconnect() {
  if (state == State::kConnected) state = State::kLost;
  link = {};
  process = {};
  stall.reset();
}

Channel::Id Watcher::next_setup(std::vector<int> ranks) {
  const auto held = lock();
  Channel::Id id{std::move(ranks)};
  for (const int rank : id.ranks) id.serials.push_back(peers_[rank].setups + 1);
  return id;
}

void Watcher::post(const Channel& setup, int member, Parcel parcel) {
  const auto held = lock();
  parcel.serial = setup.id_.serials[member];
  send(setup.id_.ranks[member], std::move(parcel));
}

Parcel Watcher::await_parcel(Channel& setup, int member) {
  auto held = lock();
  Peer& peer = peers_[setup.id_.ranks[member]];
  while (true) {
    const auto found = std::ranges::find(peer.parcels, setup.id_.serials[member], &Parcel::serial);
    if (found != peer.parcels.end()) {
      Parcel parcel = std::move(*found);
      peer.parcels.erase(found);
      return parcel;
    }
    if (end_) throw CommError(*end_);
    if (peer.state == Peer::State::kLeft)
      lockstep::fail<CommError>("{} has left the job", peer.name);
    changed_.wait(held);
  }
}

void Watcher::begin_finishing(Channel& setup) {
  const auto held = lock();
  setup.finishing_ = true;
}

void Watcher::attach(Channel& channel) {
  const auto held = lock();
  channels_.push_back(&channel);
  if (end_) channel.interrupt(*end_);
  if (channel.id_.index > 0) return;
  for (int member = 0; member < channel.size(); ++member) {
    peers_[channel.id_.ranks[member]].setups = channel.id_.serials[member];
  }
}

void Watcher::detach(Channel& channel) {
  const auto held = lock();
  std::erase(channels_, &channel);
  if (channel.id_.index > 0) return;
  for (int member = 0; member < channel.size(); ++member) {
    std::erase_if(peers_[channel.id_.ranks[member]].parcels, [&](const Parcel& parcel) {
      return parcel.serial == channel.id_.serials[member];
    });
  }
}

void Watcher::announce_leaving(Channel& channel) {
  const auto held = lock();
  if (std::exchange(channel.announced_leaving_, true)) return;
  for (int member = 0; member < channel.size(); ++member) {
    send(channel.id_.ranks[member],
         Closed{channel.id_.serials[member], channel.id_.index, channel.progress_[channel.rank()]});
  }
}

void Watcher::run() {
  try {
    while (watch_once()) {
    }
  } catch (const std::exception& error) {
    fail(fmt::format("{} cannot watch its peers: {}", name_of(self_), error.what()));
  }
}

bool Watcher::watch_once() {
  auto held = lock();
  if (closed_) return false;
  std::vector<pollfd> fds = descriptors();
  const Clock::time_point due = next_check_;
  held.unlock();
  net::wait_any(fds, {Deadline(due)});
  held.lock();

  wake_->clear();
  if (Clock::now() - due > timeout_ / 4) resumed_ = Clock::now();
  Verdict verdict;
  for (const int other : std::exchange(unread_, {})) fds[2 * other].revents |= POLLIN;
  for (int other = 0; other < size(); ++other) {
    const bool process_ended = fds[2 * other + 1].revents != 0;
    if (fds[2 * other].revents == 0 && !process_ended) continue;
    Verdict found = hear(other, process_ended);
    if (found && (!verdict || (found->relayed && !verdict->relayed))) verdict = std::move(found);
  }
  const Clock::time_point now = Clock::now();
  beat(now);
  if (!verdict && !end_) verdict = check_deadlines(now);
  held.unlock();
  if (verdict) fail(verdict->cause);
  return true;
}

std::vector<pollfd> Watcher::descriptors() const {
  std::vector<pollfd> fds;
  for (const Peer& peer : peers_) {
    const short events = peer.link.has_output() ? POLLIN | POLLOUT : POLLIN;
    fds.push_back({peer.link.socket().get(), events, 0});
    fds.push_back({peer.process.fd(), POLLIN, 0});
  }
  fds.push_back({wake_->fd(), POLLIN, 0});
  return fds;
}

Watcher::Verdict Watcher::hear(int rank, bool process_ended) {
  Peer& peer = peers_[rank];
  peer.link.flush();
  while (peer.state == Peer::State::kConnected) {
    std::optional<Message> message = peer.link.receive();
    if (!message) break;
    peer.last_heard = Clock::now();
    if (auto* failure = std::get_if<Failure>(&*message)) {
      // What follows it on the link must wait until the channels have been stopped.
      unread_.push_back(rank);
      wake_->set();
      return Finding{std::move(failure->cause), /*relayed=*/true};
    }
    handle(rank, std::move(*message));
  }
  if (peer.state != Peer::State::kConnected) return std::nullopt;
  if (!peer.link.closed_by_peer() && !process_ended) return std::nullopt;

  const std::optional<std::string> fate = end_ ? std::nullopt : peer.process.fate();
  peer.disconnect();
  return Finding{fmt::format("{} {}", peer.name, fate.value_or("died or lost its connection"))};
}

void Watcher::handle(int rank, Message message) {
  if (auto* heartbeat = std::get_if<Heartbeat>(&message)) {
    const auto& stall = heartbeat->stall;
    const bool valid = stall && stall->awaited >= 0 && stall->awaited < size();
    peers_[rank].stall = valid ? stall : std::nullopt;
    return;
  }
  if (auto* parcel = std::get_if<Parcel>(&message)) handle_parcel(rank, std::move(*parcel));
  if (std::holds_alternative<Goodbye>(message)) handle_goodbye(rank);
  if (const auto* closed = std::get_if<Closed>(&message)) {
    for (Channel* channel : channels_of(rank, closed->serial)) {
      if (channel->id_.index != closed->index) continue;
      channel->progress_[channel->member_of(rank)] = closed->progress;
      channel->note_departure(channel->member_of(rank));
    }
  }
  changed_.notify_all();
}

void Watcher::handle_parcel(int rank, Parcel parcel) {
  const std::vector<Channel*> channels = channels_of(rank, parcel.serial);
  const bool under_way = !channels.empty() && channels.front()->id_.index == 0;
  if (under_way && parcel.refusal) {
    for (Channel* channel : channels) channel->interrupt(parcel.content);
  }
  Peer& peer = peers_[rank];
  if (under_way || parcel.serial > peer.setups) peer.parcels.push_back(std::move(parcel));
}

void Watcher::handle_goodbye(int rank) {
  Peer& peer = peers_[rank];
  peer.state = Peer::State::kLeft;
  peer.disconnect();
  for (Channel* channel : channels_) {
    const int member = channel->member_of(rank);
    if (member < 0) continue;
    channel->note_departure(member);
    if (channel->id_.index > 0 || channel->finishing_) continue;
    for (Channel* unfinished : channels_of(rank, channel->id_.serials[member])) {
      unfinished->interrupt(fmt::format("{} has left the job", peer.name));
    }
  }
}

std::vector<Channel*> Watcher::channels_of(int rank, uint64_t serial) const {
  std::vector<Channel*> found;
  for (Channel* channel : channels_) {
    const int member = channel->member_of(rank);
    if (member >= 0 && channel->id_.serials[member] == serial) found.push_back(channel);
  }
  return found;
}

void Watcher::beat(Clock::time_point now) {
  if (now >= next_beat_) {
    next_beat_ = now + beat_interval_;
    Heartbeat heartbeat;
    Clock::time_point oldest = now - beat_interval_;
    for (const Channel* channel : channels_) {
      if (!channel->has_deadline() || channel->waiting_->since > oldest) continue;
      oldest = channel->waiting_->since;
      heartbeat.stall = channel->stall();
    }
    for (int other = 0; other < size(); ++other) {
      if (!peers_[other].link.has_output()) send(other, heartbeat);
    }
  }
  next_check_ = next_beat_;
}

Watcher::Verdict Watcher::check_deadlines(Clock::time_point now) {
  for (const Peer& peer : peers_) {
    if (peer.state != Peer::State::kConnected) continue;
    if (has_passed(peer.last_heard, timeout_ + beat_interval_, now)) {
      return Finding{describe_silence(peer.name, now - peer.last_heard)};
    }
  }
  for (Channel* channel : channels_) {
    if (!channel->has_deadline()) continue;
    Channel::Waiting& waiting = *channel->waiting_;
    if (has_passed(waiting.since, timeout_, now)) return Finding{explain_timeout(*channel, now)};
    if (waiting.warned || !has_passed(waiting.since, warn_after_, now)) continue;
    waiting.warned = true;
    const Stall stall = channel->stall();
    log::warning("rank {} has waited {:.3g} s for {} in {}", rank(), to_seconds(warn_after_),
                 peers_[stall.awaited].name, stall.call);
  }
  return std::nullopt;
}

bool Watcher::has_passed(Clock::time_point start, Clock::duration span, Clock::time_point now) {
  const Clock::time_point due = std::max(start, resumed_) + span;
  if (due > now) next_check_ = std::min(next_check_, due);
  return due <= now;
}

std::string Watcher::explain_timeout(const Channel& channel, Clock::time_point now) const {
  std::vector<RankStatus> ranks;
  for (const Peer& peer : peers_) {
    RankStatus& status = ranks.emplace_back(peer.name, peer.state != Peer::State::kAbsent);
    status.stall = peer.stall;
    const Clock::duration silence = now - peer.last_heard;
    if (peer.state == Peer::State::kConnected && silence > 3 * beat_interval_) {
      status.silence = silence;
    }
  }
  ranks[rank()].connected = true;
  ranks[rank()].stall = channel.stall();
  return blame(ranks, rank(), timeout());
}

void Watcher::send(int rank, Message message) {
  Peer& peer = peers_[rank];
  if (peer.state != Peer::State::kConnected) return;
  peer.link.send(std::move(message));
  if (peer.link.has_output()) wake_->set();
}

void Watcher::stop_channels(const std::string& reason) {
  if (!end_) end_ = reason;
  for (Channel* channel : channels_) channel->interrupt(*end_);
  changed_.notify_all();
}

}  // namespace lockstep::comm
