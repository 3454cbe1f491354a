#include "comm/world/registry.h"

#include <algorithm>

#include "comm/control/setup.h"

namespace lockstep::comm {
namespace {

/// Expert balancing and token dispatch run beside other traffic, and must not interleave with it.
std::string reuse_domain(const std::string& group_name) {
  const std::string name(base_name(group_name));
  return name == "mc2" || name.find("eplb") != std::string::npos ? name : "shared";
}

}  // namespace

std::optional<Registry::Key> Registry::key_for(const BackendChoice& choice,
                                               const std::vector<int>& ranks,
                                               const std::string& group_name) {
  if (!choice.understood()) return std::nullopt;
  return Key{choice.name, ranks, choice.options, reuse_domain(group_name)};
}

std::shared_ptr<Communicator> Registry::find(Setup& setup, const std::optional<Key>& key) {
  std::shared_ptr<Communicator> found;
  if (key) {
    const std::lock_guard lock(mutex_);
    if (const auto entry = entries_.find(*key); entry != entries_.end()) {
      found = entry->second.lock();
    }
  }
  // Releasing is local, so members can differ on what they still hold.
  const std::vector<std::string> votes = setup.all_gather(found && found->usable() ? "hit" : "");
  return std::ranges::count(votes, "hit") == setup.size() ? found : nullptr;
}

void Registry::record(const Key& key, const std::shared_ptr<Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
  entries_[key] = communicator;
}

void Registry::clear() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
}

}  // namespace lockstep::comm
