#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json/json.h"
#include "lockstep/weights.h"

namespace lockstep::server {

/// The tensors that one call announces, in the order in which the trainer broadcasts them.
struct Bucket {
  struct Tensor {
    std::string name;
    Dtype dtype = Dtype::kF32;
    Shape shape;

    int64_t bytes() const { return shape.numel() * static_cast<int64_t>(size_of(dtype)); }
    bool operator==(const Tensor&) const = default;
  };

  /// The most that one broadcast may hold.
  static constexpr int64_t kMaxBytes = int64_t{32} << 30;

  /// From three lists of one length. Throws InvalidArgument.
  Bucket(const Json& names, const Json& dtypes, const Json& shapes, bool as_one_broadcast);

  /// An empty shard of each tensor, as in SafetensorsReader::outline().
  std::vector<NamedTensor> outline() const;
  bool operator==(const Bucket&) const = default;

  std::vector<Tensor> tensors;
  bool is_flat = false;  ///< All their bytes come in one broadcast, with no gaps.
};

}  // namespace lockstep::server
