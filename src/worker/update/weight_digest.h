#pragma once

#include <fmt/format.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "lockstep/comm/group.h"
#include "weights/load/ledger.h"
#include "weights/table/weight_io.h"

namespace lockstep::worker {

/// Reads the weights back from the platform, and computes the fingerprint of each whole tensor,
/// which does not depend on how it is sharded. All of `holders` make the same calls.
class StoredWeights {
 public:
  StoredWeights(const weights::WeightTable& table, weights::WeightIo& io,
                const weights::Ledger& ledger, comm::Group& holders)
      : table_(table), io_(io), ledger_(ledger), holders_(holders) {}

  /// Several ranks may hold the same element. The first of them reads it, counting round from
  /// `first_holder`, so that argument chooses the replica that is read.
  std::string digest(int first_holder);
  /// One for each of the table's tensors. With `only`, just the tensor at that index is read.
  std::vector<uint64_t> fingerprints(int first_holder, std::optional<size_t> only = {});

 private:
  uint64_t fingerprint(size_t part, const Box& box);

  const weights::WeightTable& table_;
  weights::WeightIo& io_;
  const weights::Ledger& ledger_;
  comm::Group& holders_;
};

/// The adapters' part of a digest. An engine and a trainer both compute it with this.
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
