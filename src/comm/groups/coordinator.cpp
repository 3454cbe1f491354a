#include "lockstep/comm/coordinator.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/wire.h"
#include "comm/control/setup.h"
#include "comm/groups/group_impl.h"
#include "comm/groups/message_queue.h"
#include "comm/world/world.h"

namespace lockstep::comm {
namespace {

/// This rank's list, once the lists have been found to partition the world.
const std::vector<int>& own_list(const RankLists& lists, const World& world) {
  std::vector<const std::vector<int>*> list_of(world.size());
  for (const std::vector<int>& list : lists) {
    for (const int rank : list) {
      if (rank < 0 || rank >= world.size() || list_of[rank] != nullptr) {
        fail<InvalidArgument>("in {}, rank {} comes twice or lies outside the world of size {}",
                              lists, rank, world.size());
      }
      list_of[rank] = &list;
    }
  }
  const auto missing = std::ranges::find(list_of, nullptr);
  if (missing != list_of.end()) {
    fail<InvalidArgument>("rank {} is in none of the lists {}", missing - list_of.begin(), lists);
  }
  return *list_of[world.rank()];
}

std::string host_backend_for(const GroupOptions& device) {
  return device.backend == "shm" || device.backend == "gloo" ? device.backend : "auto";
}

}  // namespace

struct Coordinator::Impl {
  Impl(std::shared_ptr<World::Impl> world_impl, const std::vector<int>& ranks,
       const CoordinatorOptions& chosen)
      : world(std::move(world_impl)),
        options(chosen),
        name(fmt::format("{}:{}", options.name, world->name_count(options.name))),
        host(empty_group(ranks, name + " (host)")) {
    if (options.use_device_communicator) device = empty_group(ranks, name);
  }

  Group empty_group(const std::vector<int>& ranks, const std::string& group_name) const {
    return Group(std::make_unique<Group::Impl>(world, ranks, group_name));
  }

  void make_host_side(Setup& setup) {
    const std::string backend = host_backend_for(options.device);
    setup.agree_on(fmt::format("coordinator {} on {}{}{}", options.name, options.device.backend,
                               device ? " with a device group" : "",
                               options.use_message_queue ? " with a queue" : ""));
    const BackendChoice choice(setup, {.backend = backend}, name);
    host.impl_->hold(world->create<Communicator>(setup, *world, choice, host.name()));
    if (!options.use_message_queue) return;
    queue = MessageQueue(world->create<MessageQueue::Impl>(
        setup, Fabric::Plan{backend, world->address()}, name, options.queue));
  }

  /// Runs a setup that ends by taking the device group's communicator, if there is such a group.
  /// The registry and the group change only once all members have succeeded.
  void make(const std::function<void(Setup&)>& first_steps) {
    std::optional<Registry::Key> key;
    std::shared_ptr<Communicator> communicator;
    world->make(host.ranks(), "group " + name, [&](Setup& setup) {
      first_steps(setup);
      if (!device) return;
      const BackendChoice choice(setup, options.device, name);
      setup.agree_on(fmt::format("the device group of {} on {}", options.name, choice.describe()));
      key = Registry::key_for(choice, host.ranks(), name);
      communicator = world->registry().find(setup, key);
      if (!communicator) communicator = world->create<Communicator>(setup, *world, choice, name);
    });
    if (key) world->registry().record(*key, communicator);
    if (device) device->impl_->hold(std::move(communicator));
  }

  std::shared_ptr<World::Impl> world;
  CoordinatorOptions options;
  std::string name;
  std::atomic<bool> closed = false;
  // In the order of their making, so that they are destroyed in reverse.
  Group host;
  std::optional<MessageQueue> queue;
  std::optional<Group> device;
};

Coordinator::Coordinator(World& world, const RankLists& group_ranks,
                         const CoordinatorOptions& options)
    : impl_(std::make_unique<Impl>(world.impl_, own_list(group_ranks, world), options)) {
  impl_->make([&](Setup& setup) { impl_->make_host_side(setup); });
  impl_->world->count_name(options.name);
}

Coordinator::Coordinator(Coordinator&&) noexcept = default;
Coordinator& Coordinator::operator=(Coordinator&&) noexcept = default;
Coordinator::~Coordinator() = default;

const std::string& Coordinator::unique_name() const { return impl_->name; }
int Coordinator::size() const { return impl_->host.size(); }
int Coordinator::rank_in_group() const { return impl_->host.rank(); }
int Coordinator::local_rank() const { return impl_->options.local_rank; }

int Coordinator::rank() const { return ranks()[rank_in_group()]; }
const std::vector<int>& Coordinator::ranks() const { return impl_->host.ranks(); }
int Coordinator::first_rank() const { return ranks().front(); }
int Coordinator::last_rank() const { return ranks().back(); }
int Coordinator::next_rank() const { return ranks()[(rank_in_group() + 1) % size()]; }
int Coordinator::previous_rank() const { return ranks()[(rank_in_group() + size() - 1) % size()]; }

Group& Coordinator::host_group() { return impl_->host; }

Group& Coordinator::device_group() {
  if (!impl_->device) fail<InvalidArgument>("{} was made without a device group", impl_->name);
  return *impl_->device;
}

MessageQueue& Coordinator::queue() {
  if (!impl_->queue) fail<InvalidArgument>("{} was made without a message queue", impl_->name);
  return *impl_->queue;
}

void Coordinator::check_device_calls() {
  const std::shared_ptr<Communicator> device = device_group().impl_->communicator();
  const std::vector<std::string> histories =
      host_group().all_gather_bytes(wire::encode(device ? device->history() : 0));
  if (std::ranges::count(histories, histories.front()) == size()) return;

  const std::vector<std::string> calls =
      host_group().all_gather_bytes(device ? "\n" + device->recent_calls("    ") : "suspended");
  const std::string cause = fmt::format("the ranks made different calls on group {}, of late:{}",
                                        impl_->name, list_by_rank(ranks(), calls));
  impl_->world->watcher().fail(cause);
  throw CommError(cause);
}

bool Coordinator::suspend() {
  return impl_->device && !impl_->closed && impl_->device->impl_->release("suspended");
}

bool Coordinator::resume() {
  if (impl_->closed) fail<CommError>("group {} is closed", impl_->name);
  if (!impl_->device || impl_->device->impl_->communicator()) return false;
  impl_->make([](Setup&) {});
  return true;
}

void Coordinator::close() {
  impl_->closed = true;
  if (impl_->device) impl_->device->close();
  if (impl_->queue) impl_->queue->close();
  impl_->host.close();
}

}  // namespace lockstep::comm
