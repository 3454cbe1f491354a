#pragma once

#include <sched.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/os/futex.h"
#include "base/os/yielding.h"
#include "comm/control/channel.h"
#include "comm/transport/shared_memory.h"
#include "lockstep/plugin/transport.h"

namespace lockstep::comm {

class Setup;

/// Two cache lines, since CPUs fetch them in pairs.
inline constexpr size_t kFalseSharingRange = 128;

/// Moves bytes between the members of a channel. Members that share memory with this one are
/// "near". The others are "far", and are reached through a transport such as Gloo.
class Fabric {
 public:
  struct Plan {
    /// "auto", "shm", or the name of a transport.
    std::string backend;
    /// This rank's IP address.
    std::string address;
    /// Whether only member 0 talks to the others.
    bool star = false;
  };

  /// Decides who is near. Nothing else works until connect().
  Fabric(Setup& setup, Channel& channel, Plan plan);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric();

  /// A collective step of the setup.
  void connect(Setup& setup, size_t shared_bytes, size_t private_bytes);

  Channel& channel() const { return channel_; }
  /// The members that share this one's memory, itself among them, and those behind the transport.
  const std::vector<int>& near() const { return near_; }
  const std::vector<int>& far() const { return far_; }
  bool is_near(int member) const { return near_index_[member] >= 0; }
  /// Its place in near().
  int near_index(int member) const { return near_index_[member]; }

  std::byte* shared_memory() const { return shared_.get() + near_.size() * sizeof(Doorbell); }
  /// For the transport to receive into. It outlives the transport.
  std::byte* private_memory() const { return private_.get(); }

  /// Waits until a near member makes `ready` true. Returns false if it has left instead, and throws
  /// CommError if the channel is stopped. `ready` must use sequentially consistent loads.
  template <typename Ready>
  bool await(Channel::Wait& wait, int member, const Ready& ready);
  /// Follows each sequentially consistent store that a near member may be waiting for.
  void notify(int member) {
    Doorbell& bell = doorbell(member);
    if (bell.sleeping_for == channel_.rank() + 1) bell.ring();
  }

  /// As in Transport. These return false if the member has left, and throw CommError otherwise.
  bool start_send(int member, int tag, std::span<const std::byte> message);
  bool start_recv(int member, int tag, std::span<std::byte> buffer);
  bool finish_send(Channel::Wait& wait, int member, int tag);
  bool finish_recv(Channel::Wait& wait, int member, int tag);

 private:
  /// Each member sleeps on a futex of its own, which the watcher can ring as well as a peer.
  struct alignas(kFalseSharingRange) Doorbell {
    void ring() {
      ++rings;
      futex_wake_all(rings);
    }

    std::atomic<uint32_t> rings;
    /// One more than the member that is awaited, or 0 while awake.
    std::atomic<int> sleeping_for;
    /// One more than the CPU on which the member last waited.
    std::atomic<int> cpu;
  };

  static constexpr int kSpins = 128;

  Doorbell& doorbell(int member) const {
    return reinterpret_cast<Doorbell*>(shared_.get())[near_index_[member]];
  }

  int note_cpu() {
    const int cpu = ::sched_getcpu() + 1;
    std::atomic<int>& noted = doorbell(channel_.rank()).cpu;
    // Peers read this cache line in every round, so it must seldom change.
    if (noted.load(std::memory_order_relaxed) != cpu) noted.store(cpu, std::memory_order_relaxed);
    return cpu;
  }

  /// Returns whether this thread has left the CPU that it shared with `member`.
  bool step_aside(int member);
  template <typename Ready>
  bool sleep(int member, const Ready& ready);
  std::unique_ptr<Transport> create_transport() const;
  void connect_far_members(const std::vector<Parcel>& parcels);
  template <typename Action>
  bool with_transport(int member, const Action& action);

  Channel& channel_;
  Plan plan_;
  std::vector<int> near_;
  std::vector<int> far_;
  std::vector<int> near_index_;
  int ranks_on_host_;
  Clock::time_point next_step_aside_;
  Pages shared_;
  Pages private_;
  std::unique_ptr<Transport> transport_;
};

template <typename Ready>
bool Fabric::await(Channel::Wait& wait, int member, const Ready& ready) {
  const int cpu = note_cpu();
  if (ready()) return true;
  // Spinning is in vain while it keeps the awaited rank off its CPU. So is yielding: each worker
  // has a session of its own, and with autogroup scheduling Linux yields only within a session.
  if (doorbell(member).cpu.load(std::memory_order_relaxed) != cpu || step_aside(member)) {
    for (int spin = 0; spin < kSpins; ++spin) {
      cpu_relax();
      if (ready()) return true;
    }
    if (yield_until(ready)) return true;
  }
  wait.on(member);
  const bool arrived = sleep(member, ready);
  if (!arrived) channel_.throw_if_stopped();
  return arrived;
}

template <typename Ready>
bool Fabric::sleep(int member, const Ready& ready) {
  Doorbell& bell = doorbell(channel_.rank());
  bell.sleeping_for = member + 1;
  while (true) {
    const uint32_t rings = bell.rings;
    const bool hopeless = channel_.stopped() || channel_.has_left(member);
    const bool arrived = ready();
    if (arrived || hopeless) {
      bell.sleeping_for = 0;
      return arrived;
    }
    futex_wait(bell.rings, rings);
  }
}

}  // namespace lockstep::comm
