#pragma once

#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace lockstep::aten {

/// Sets variables of the environment, and then puts back what was there. c10d's backends take some
/// settings from nowhere else, each as it is constructed, and a trainer's must keep their own.
class ScopedVariables {
 public:
  explicit ScopedVariables(const std::map<std::string, std::string>& values) {
    for (const auto& [name, value] : values) {
      const char* old = std::getenv(name.c_str());
      saved_[name] = old != nullptr ? std::optional<std::string>(old) : std::nullopt;
      ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
    }
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;

  ~ScopedVariables() {
    for (const auto& [name, old] : saved_) {
      old ? ::setenv(name.c_str(), old->c_str(), /*overwrite=*/1) : ::unsetenv(name.c_str());
    }
  }

 private:
  /// Or one thread would save, and later put back, what another has set.
  static inline std::mutex turns_;
  std::lock_guard<std::mutex> turn_{turns_};
  std::map<std::string, std::optional<std::string>> saved_;
};

}  // namespace lockstep::aten
