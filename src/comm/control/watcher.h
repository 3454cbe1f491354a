#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/os/socket.h"
#include "comm/control/channel.h"
#include "comm/control/link.h"
#include "comm/control/peer_process.h"
#include "lockstep/comm/world.h"

namespace lockstep::comm {

/// One rank's view of the job's health. Its thread holds a control link to every other rank, sends
/// heartbeats, and keeps the deadlines of this rank's waits. The first failure that it sees or
/// hears of goes out on every link and stops every channel.
class Watcher {
 public:
  explicit Watcher(const WorldOptions& options);
  ~Watcher();

  int rank() const { return self_.rank; }
  int size() const { return self_.size; }
  Seconds timeout() const { return Seconds(self_.timeout_seconds); }
  /// How this rank introduces itself, but for the token.
  const Hello& self() const { return self_; }

  void add_peer(const Hello& hello, Link link);
  bool has_met(int rank) const;
  /// Whether descriptors, and so memory, can be passed to that rank.
  bool is_local(int rank) const;
  std::vector<int> local_ranks() const;
  int device_index() const;
  std::string describe(int rank) const;

  void fail(const std::string& cause);
  std::optional<std::string> failure() const;
  /// Called after a connection broke, which is a symptom. Gives the cause a moment to arrive, until
  /// the channel is stopped or `member`, if any, has left it.
  void await_cause(const Channel& channel, std::optional<int> member);

  /// From here on nothing counts as a failure.
  void begin_closing();
  /// Stops every channel, says goodbye, and ends the thread.
  void close(const std::string& reason);

  /// These carry the messages of a Setup.
  Channel::Id next_setup(std::vector<int> ranks);
  void post(const Channel& setup, int member, Parcel parcel);
  Parcel await_parcel(Channel& setup, int member);
  void begin_finishing(Channel& setup);

 private:
  friend class Channel;

  struct Peer {
    enum class State { kAbsent, kConnected, kLeft, kLost };

    void disconnect();

    State state = State::kAbsent;
    std::string name;
    bool local = false;
    bool sees_same_devices = false;
    Link link;
    PeerProcess process;
    Clock::time_point last_heard;
    std::optional<Stall> stall;
    uint64_t setups = 0;
    std::deque<Parcel> parcels;
  };

  std::unique_lock<std::mutex> lock() const { return std::unique_lock(mutex_); }
  void attach(Channel& channel);
  void detach(Channel& channel);
  void announce_leaving(Channel& channel);

  struct Finding {
    std::string cause;
    /// Another rank found it, and so earlier than whatever this rank sees at the same time.
    bool relayed = false;
  };
  using Verdict = std::optional<Finding>;

  void run();
  /// Returns false once closed.
  bool watch_once();

  // The caller of these holds the lock.
  std::vector<pollfd> descriptors() const;
  Verdict hear(int rank, bool process_ended);
  void handle(int rank, Message message);
  void handle_parcel(int rank, Parcel parcel);
  void handle_goodbye(int rank);
  /// A setup that was shared with that rank, if it is under way, and then what it has made.
  std::vector<Channel*> channels_of(int rank, uint64_t serial) const;
  void beat(Clock::time_point now);
  Verdict check_deadlines(Clock::time_point now);
  /// Whether `span` has passed since `start`. If not, the thread will look again when it has.
  bool has_passed(Clock::time_point start, Clock::duration span, Clock::time_point now);
  std::string explain_timeout(const Channel& channel, Clock::time_point now) const;
  void send(int rank, Message message);
  void stop_channels(const std::string& reason);

  Hello self_;
  Clock::duration timeout_;
  Clock::duration warn_after_;
  std::function<void(const std::string&)> on_failure_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::vector<Channel*> channels_;
  std::optional<std::string> failure_;
  /// Why no channel can work any more: the failure, or that the world was closed.
  std::optional<std::string> end_;
  bool closing_ = false;
  bool closed_ = false;
  /// Ranks whose links may hold messages that poll() doesn't know of.
  std::vector<int> unread_;
  Clock::duration beat_interval_;
  Clock::time_point next_beat_;
  Clock::time_point next_check_;
  /// When this process last came back from being stopped. Silence before that is not blamed on any
  /// peer.
  Clock::time_point resumed_;

  std::optional<net::Event> wake_;
  std::thread thread_;
};

}  // namespace lockstep::comm
