#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/control/watcher.h"
#include "comm/world/registry.h"
#include "comm/world/rendezvous.h"
#include "comm/world/resource.h"
#include "lockstep/comm/world.h"

namespace lockstep::comm {

class Setup;

class World::Impl {
 public:
  explicit Impl(WorldOptions options);

  void connect();
  void close();

  Watcher& watcher() const { return *watcher_; }
  Registry& registry() { return registry_; }
  /// The IP address at which other hosts reach this rank.
  std::string address();
  /// A new connection, whose keys all start with `prefix`.
  std::shared_ptr<Store> connect_store(const std::string& prefix,
                                       std::shared_ptr<const net::Event> cancel);

  /// Checks `ranks`, and runs a Setup among them.
  void make(const std::vector<int>& ranks, const std::string& what,
            const std::function<void(Setup&)>& steps);

  /// Makes a resource that close() will close too.
  template <typename T, typename... Args>
  std::shared_ptr<T> create(Args&&... args) {
    auto resource = std::make_shared<T>(std::forward<Args>(args)...);
    adopt(resource);
    return resource;
  }

  int communicator_count();
  /// How many coordinators of that name have been made.
  int name_count(const std::string& name);
  void count_name(const std::string& name);

 private:
  void adopt(const std::shared_ptr<Resource>& resource);
  std::vector<std::shared_ptr<Resource>> live_resources();

  WorldOptions options_;
  std::shared_ptr<Watcher> watcher_;
  Registry registry_;
  std::atomic<bool> connecting_ = false;
  std::atomic<bool> connected_ = false;

  std::mutex mutex_;
  Meeting meeting_;
  std::vector<std::weak_ptr<Resource>> resources_;
  std::map<std::string, int> name_counts_;
  bool closed_ = false;
};

}  // namespace lockstep::comm
