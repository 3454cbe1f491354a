#include "comm/transport/fabric.h"

#include <fcntl.h>

#include "base/error.h"
#include "base/os/plugins.h"
#include "comm/control/setup.h"
#include "comm/control/watcher.h"

namespace lockstep::comm {

Fabric::Fabric(Setup& setup, Channel& channel, Plan plan)
    : channel_(channel),
      plan_(std::move(plan)),
      near_index_(channel.size(), -1),
      ranks_on_host_(static_cast<int>(channel.watcher().local_ranks().size())) {
  const bool may_share = plan_.backend == "auto" || plan_.backend == "shm";
  const int self = channel.rank();
  for (int member = 0; member < channel.size(); ++member) {
    // Members of a star share memory with each other only by sharing that of member 0.
    const bool via_hub = plan_.star && self != 0;
    const bool shares = may_share && setup.is_local(member) && (!via_hub || setup.is_local(0));
    if (member == self || shares) {
      near_index_[member] = static_cast<int>(near_.size());
      near_.push_back(member);
    } else if (!via_hub || member == 0) {
      far_.push_back(member);
    }
  }
  if (plan_.backend == "shm" && !far_.empty()) {
    fail<InvalidArgument>("{} shares no memory with {}; use the backend auto in place of shm",
                          channel.describe(far_.front()), channel.describe(self));
  }
}

Fabric::~Fabric() { channel_.set_hooks({}); }

void Fabric::connect(Setup& setup, size_t shared_bytes, size_t private_bytes) {
  const size_t size = near_.size() * sizeof(Doorbell) + shared_bytes;
  std::vector<Parcel> parcels(channel_.size());
  if (near_.front() == channel_.rank()) {
    const Fd memory = create_shared_memory(size);
    for (const int member : near_) {
      parcels[member].attachment.reset(::fcntl(memory.get(), F_DUPFD_CLOEXEC, 0));
      if (!parcels[member].attachment) fail_errno("cannot pass on shared memory");
    }
  }
  if (!far_.empty()) {
    if (private_bytes > 0) private_ = map_private_memory(private_bytes);
    transport_ = create_transport();
    for (const int member : far_) parcels[member].content = transport_->listen(member);
  }

  parcels = setup.exchange(std::move(parcels));
  shared_ = map_shared_memory(parcels[near_.front()].attachment, size);
  Channel::Hooks hooks{.wake = [this] { doorbell(channel_.rank()).ring(); }};
  if (transport_) hooks.abort = [this] { transport_->abort(); };
  channel_.set_hooks(std::move(hooks));
  connect_far_members(parcels);
}

// Linux leaves two threads that keep yielding to each other on one CPU for tens of milliseconds,
// even beside an idle one, and a small collective then takes twenty times as long. Taking that CPU
// out of the affinity mask for a moment moves this thread at once.
bool Fabric::step_aside(int member) {
  if (channel_.rank() < member || Clock::now() < next_step_aside_) return false;
  next_step_aside_ = Clock::now() + std::chrono::milliseconds(10);
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
  if (CPU_COUNT(&allowed) < ranks_on_host_) return false;
  cpu_set_t elsewhere = allowed;
  CPU_CLR(::sched_getcpu(), &elsewhere);
  if (::sched_setaffinity(0, sizeof elsewhere, &elsewhere) != 0) return false;
  ::sched_setaffinity(0, sizeof allowed, &allowed);
  note_cpu();
  return true;
}

std::unique_ptr<Transport> Fabric::create_transport() const {
  const std::string name = plan_.backend == "auto" ? "gloo" : plan_.backend;
  const TransportEntry* entry = plugins::find_transport(name);
  if (entry == nullptr) {
    fail<InvalidArgument>(
        "reaching {} takes the plugin {}.so, which was not found; install libgloo-dev and build "
        "again, or add its folder to LOCKSTEP_PLUGIN_PATH",
        channel_.describe(far_.front()), name);
  }
  return entry->create({channel_.rank(), channel_.size(), plan_.address});
}

void Fabric::connect_far_members(const std::vector<Parcel>& parcels) {
  Channel::Wait wait(channel_);
  for (const int member : far_) {
    wait.on(member);
    try {
      transport_->connect(member, parcels[member].content);
    } catch (const std::exception& error) {
      channel_.watcher().await_cause(channel_, std::nullopt);
      fail<CommError>("cannot connect to {}: {}", channel_.describe(member), error.what());
    }
  }
}

template <typename Action>
bool Fabric::with_transport(int member, const Action& action) {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    Watcher& watcher = channel_.watcher();
    watcher.await_cause(channel_, member);
    if (!channel_.stopped() && channel_.has_left(member)) return false;
    if (!channel_.stopped()) {
      watcher.fail(fmt::format("{} lost its connection to {}: {}",
                               channel_.describe(channel_.rank()), channel_.describe(member),
                               error.what()));
    }
    channel_.throw_if_stopped();
    throw CommError(error.what());
  }
}

bool Fabric::start_send(int member, int tag, std::span<const std::byte> message) {
  return with_transport(member, [&] { transport_->start_send(member, tag, message); });
}

bool Fabric::start_recv(int member, int tag, std::span<std::byte> buffer) {
  return with_transport(member, [&] { transport_->start_recv(member, tag, buffer); });
}

bool Fabric::finish_send(Channel::Wait& wait, int member, int tag) {
  wait.on(member);
  return with_transport(member, [&] { transport_->finish_send(member, tag); });
}

bool Fabric::finish_recv(Channel::Wait& wait, int member, int tag) {
  wait.on(member);
  return with_transport(member, [&] { transport_->finish_recv(member, tag); });
}

}  // namespace lockstep::comm
