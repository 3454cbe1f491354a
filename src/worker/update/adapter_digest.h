#pragma once

#include <fmt/format.h>

#include <map>
#include <optional>
#include <string>

#include "base/hash.h"

namespace lockstep::worker {

/// The adapters' part of a digest, as an engine and a trainer both reckon it.
class AdapterDigest {
 public:
  /// In the order of the names. `matrices` is their digest, and `scales` is by module.
  void add(const std::string& name, const std::string& matrices,
           const std::map<std::string, float>& scales) {
    std::string text = fmt::format("{:?} {}", name, matrices);
    for (const auto& [module, scale] : scales) text += fmt::format(" {} {}", module, scale);
    hash_ = hash_bytes(text, hash_.value_or(Hash128()));
  }

  /// Each part stays readable, so that a user sees which of them differs.
  std::string after(const std::string& weights) const {
    return hash_ ? fmt::format("{}+{:016x}{:016x}", weights, hash_->high, hash_->low) : weights;
  }

 private:
  std::optional<Hash128> hash_;
};

}  // namespace lockstep::worker
