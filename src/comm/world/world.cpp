#include "comm/world/world.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "comm/control/setup.h"
#include "comm/store/store_client.h"

namespace lockstep::comm {
namespace {

constexpr const char* kClosed = "the world was closed on this rank";

void check_rank(int rank, int size) {
  if (rank < 0 || rank >= size) {
    fail<InvalidArgument>("there is no rank {} in a world of size {}", rank, size);
  }
}

WorldOptions checked(WorldOptions options) {
  check_rank(options.rank, options.size);
  check_timeout(options.timeout);
  check_timeout(options.warn_after);
  if (options.size > 1) check_port(options.port);
  return options;
}

}  // namespace

World::Impl::Impl(WorldOptions options)
    : options_(checked(std::move(options))), watcher_(std::make_shared<Watcher>(options_)) {}

void World::Impl::connect() {
  if (connecting_.exchange(true))
    lockstep::fail<InvalidArgument>("connect() has been called already");
  Meeting meeting = rendezvous(options_, watcher_);
  const std::lock_guard lock(mutex_);
  if (closed_) throw CommError(kClosed);
  meeting_ = std::move(meeting);
  connected_ = true;
}

void World::Impl::close() {
  watcher_->begin_closing();
  Meeting meeting;
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    meeting = std::exchange(meeting_, {});
  }
  const std::vector<std::shared_ptr<Resource>> resources = live_resources();
  std::for_each(resources.rbegin(), resources.rend(), [](auto& one) { one->close(kClosed); });
  registry_.clear();
  watcher_->close(kClosed);
}

std::string World::Impl::address() {
  const std::lock_guard lock(mutex_);
  return meeting_.address;
}

std::shared_ptr<Store> World::Impl::connect_store(const std::string& prefix,
                                                  std::shared_ptr<const net::Event> cancel) {
  net::Address address{options_.host, options_.port};
  if (options_.size == 1) {
    const std::lock_guard lock(mutex_);
    if (!meeting_.server)
      meeting_.server = std::make_unique<StoreServer>("127.0.0.1", 0, options_.secret);
    address = {"127.0.0.1", meeting_.server->port()};
  }
  // Waits here outlast the watcher's, which can say who is to blame.
  return std::make_shared<StoreClient>(
      StoreClient::Options{address, fmt::format("lockstep/{}/{}/", options_.prefix, prefix),
                           options_.timeout * 1.25, std::move(cancel), JobSecret(options_.secret)});
}

void World::Impl::make(const std::vector<int>& ranks, const std::string& what,
                       const std::function<void(Setup&)>& steps) {
  if (!connected_)
    lockstep::fail<InvalidArgument>("cannot make {} in a world that is not connected", what);
  for (const int rank : ranks) check_rank(rank, options_.size);
  if (std::set(ranks.begin(), ranks.end()).size() != ranks.size()) {
    lockstep::fail<InvalidArgument>("a rank comes twice in {}, the ranks of {}", ranks, what);
  }
  if (std::ranges::count(ranks, options_.rank) == 0) {
    lockstep::fail<InvalidArgument>("rank {} is not among {}, the ranks of {}", options_.rank,
                                    ranks, what);
  }
  Setup::run(watcher_, ranks, what, steps);
}

int World::Impl::communicator_count() {
  const auto is_open_communicator = [](const std::shared_ptr<Resource>& resource) {
    const auto* communicator = dynamic_cast<const Communicator*>(resource.get());
    return communicator != nullptr && communicator->usable();
  };
  return static_cast<int>(std::ranges::count_if(live_resources(), is_open_communicator));
}

int World::Impl::name_count(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return name_counts_[name];
}

void World::Impl::count_name(const std::string& name) {
  const std::lock_guard lock(mutex_);
  ++name_counts_[name];
}

void World::Impl::adopt(const std::shared_ptr<Resource>& resource) {
  const std::lock_guard lock(mutex_);
  if (closed_) throw CommError(kClosed);
  std::erase_if(resources_, [](const auto& known) { return known.expired(); });
  resources_.push_back(resource);
}

std::vector<std::shared_ptr<Resource>> World::Impl::live_resources() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Resource>> live;
  for (const auto& known : resources_) {
    if (auto resource = known.lock()) live.push_back(std::move(resource));
  }
  return live;
}

World::World(WorldOptions options) : World(std::move(options), Deferred{}) { connect(); }

World::World(WorldOptions options, Deferred) : impl_(std::make_shared<Impl>(std::move(options))) {}

World::~World() { close(); }

void World::connect() { impl_->connect(); }
int World::rank() const { return impl_->watcher().rank(); }
int World::size() const { return impl_->watcher().size(); }
std::vector<int> World::local_ranks() const { return impl_->watcher().local_ranks(); }
int World::device_index() const { return impl_->watcher().device_index(); }

std::string World::describe(int rank) const {
  check_rank(rank, size());
  return impl_->watcher().describe(rank);
}

int World::communicator_count() const { return impl_->communicator_count(); }
void World::fail(const std::string& cause) { impl_->watcher().fail(cause); }
std::optional<std::string> World::failure() const { return impl_->watcher().failure(); }
void World::close() { impl_->close(); }

}  // namespace lockstep::comm
