#include "worker/update/weight_sharing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <set>

#include "base/error.h"
#include "base/os/log.h"
#include "base/os/socket.h"
#include "lockstep/plugin/sharing.h"
#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

// Replicas that a launcher has bound to different nodes are each faster with a copy in their own.
std::set<std::string> allowed_numa_nodes() {
  cpu_set_t allowed{};
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<std::string> nodes;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::error_code unknown;
    const std::string folder = fmt::format("/sys/devices/system/cpu/cpu{}", cpu);
    for (const auto& entry : std::filesystem::directory_iterator(folder, unknown)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) nodes.insert(name);
    }
  }
  return nodes;
}

std::string describe_holding(const WeightSharing::Holding& holding) {
  return fmt::format("{} {} {}", holding.host, holding.place_in_replica,
                     fmt::join(allowed_numa_nodes(), " "));
}

// A memfd has no name that could outlive the ranks, and the size of /dev/shm does not limit it.
Fd hand_out_file(const Fd& listener) {
  Fd file(::memfd_create("lockstep-weights", MFD_CLOEXEC));
  if (!file) fail_errno<CommError>("cannot make shared memory");
  for (int waiting = 0; waiting < SOMAXCONN; ++waiting) {
    const Fd sharer = net::accept_from(listener);
    if (!sharer) break;
    if (net::is_own_user(sharer)) net::send_some(sharer, "w", file.get());
  }
  return file;
}

// The file that the rank `maker` has made, or none. The ranks meet after each step, so no socket is
// ever waited for.
Fd pass_file(comm::Group& everyone, std::optional<int> maker) {
  const bool is_maker = maker == everyone.rank();
  const auto try_to = [](const std::function<void()>& step) {
    if (const auto refusal = attempt(step))
      log::warning("replicas keep their own copies of the weights: {}", refusal->cause);
  };
  std::random_device random;
  const std::string name = fmt::format("lockstep-weights-{:x}-{:x}", random(), random());
  Fd socket;
  if (is_maker) try_to([&] { socket = net::listen_local(name); });
  const auto names = all_gather_value(everyone, socket ? name : std::string());
  if (maker && !is_maker && !names[*maker].empty())
    try_to([&] { socket = net::connect_local(names[*maker]); });
  everyone.barrier();
  Fd file;
  if (socket && is_maker) try_to([&] { file = hand_out_file(socket); });
  everyone.barrier();
  std::string message;
  if (socket && !is_maker) file = net::receive_some(socket, message).attachment;
  return file;
}

}  // namespace

WeightSharing::WeightSharing(comm::Group& everyone, const std::optional<Holding>& holding) {
  const std::string own = holding ? describe_holding(*holding) : "";
  const std::vector<std::string> all = all_gather_value(everyone, own);
  std::optional<int> maker;
  if (holding && std::ranges::count(all, own) > 1)
    maker = static_cast<int>(std::ranges::find(all, own) - all.begin());
  file_ = pass_file(everyone, maker);

  const int self = everyone.rank();
  const std::vector<int> copies = all_gather_value(everyone, file_ ? maker.value_or(self) : self);
  for (const int copy : copies)
    sharers_.push_back(static_cast<int>(std::ranges::count(copies, copy)));
  portion_ = {static_cast<int>(std::count(copies.begin(), copies.begin() + self, copies[self])),
              sharers_[self]};
}

void WeightSharing::back(Platform& platform, const Region& weights) {
  const Fd file = std::move(file_);
  if (portion_.sharers == 1) return;
  dynamic_cast<MemorySharing&>(platform).share(weights.start().buffer,
                                               {file.get(), portion_.place, portion_.sharers});
}

}  // namespace lockstep::worker
