#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/world/communicator.h"

namespace lockstep::comm {

/// The communicators that equal device groups can share. A group's shared_ptr is its lease: the
/// last release destroys the communicator, and no lease ever touches the registry.
class Registry {
 public:
  struct Key {
    std::string backend;
    std::vector<int> ranks;
    BackendOptions options;
    std::string domain;

    auto operator<=>(const Key&) const = default;
  };

  /// Nothing if such a group must not share.
  static std::optional<Key> key_for(const BackendChoice& choice, const std::vector<int>& ranks,
                                    const std::string& group_name);

  /// A collective step of the setup. Null on all members unless all still hold the communicator.
  std::shared_ptr<Communicator> find(Setup& setup, const std::optional<Key>& key);
  /// Called once the setup has succeeded.
  void record(const Key& key, const std::shared_ptr<Communicator>& communicator);
  void clear();

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Communicator>> entries_;
};

}  // namespace lockstep::comm
