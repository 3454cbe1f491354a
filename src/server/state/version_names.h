#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/json/json.h"
#include "lockstep/engine.h"

namespace lockstep::server {

/// The names that a trainer gives to the engine's weight versions. Any thread may call it.
class VersionNames {
 public:
  explicit VersionNames(const Engine& engine) : engine_(engine) {}

  /// The version's name, or its number if it has none.
  Json label(int64_t version) const {
    const std::lock_guard lock(mutex_);
    const auto found = names_.find(version);
    return found != names_.end() ? Json(found->second) : Json(version);
  }

  void name_current(const std::string& name) { set(engine_.weight_version(), name); }

  /// The name comes first, since requests run as soon as the update has committed.
  void name_next(const std::optional<std::string>& name, const std::function<void()>& commit) {
    const int64_t version = engine_.weight_version() + 1;
    set(version, name);
    try {
      commit();
    } catch (...) {
      set(version, std::nullopt);
      throw;
    }
  }

 private:
  void set(int64_t version, const std::optional<std::string>& name) {
    const std::lock_guard lock(mutex_);
    names_.erase(version);
    if (name) names_.emplace(version, *name);
  }

  const Engine& engine_;
  mutable std::mutex mutex_;
  std::map<int64_t, std::string> names_;
};

}  // namespace lockstep::server
