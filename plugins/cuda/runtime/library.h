#pragma once

#include <array>
#include <compare>
#include <vector>

#include "runtime/sizes.h"

namespace lockstep::gpu {

/// A vendor's matrix products. Nothing is assumed about their bits: see program/tuner.h.
class Library {
 public:
  static constexpr size_t kWorkspaceBytes = 4 << 20;

  using Algorithm = std::array<uint64_t, 8>;

  /// out[rows][columns] = x[rows][depth] matrix[columns][depth]^T + bias, with padded() strides.
  struct Problem {
    int rows = 0;
    int columns = 0;
    int depth = 0;
    bool has_bias = false;

    auto operator<=>(const Problem&) const = default;
  };

  /// Each starts on kAlignment bytes.
  struct Operands {
    const Bf16* x = nullptr;
    const Bf16* matrix = nullptr;
    const float* bias = nullptr;
    float* out = nullptr;
    void* workspace = nullptr;
  };

  virtual ~Library() = default;

  virtual std::vector<Algorithm> propose(const Problem& problem) = 0;
  /// Queues the product, or returns false.
  virtual bool multiply(const Problem& problem, const Algorithm& algorithm,
                        const Operands& operands) = 0;
};

}  // namespace lockstep::gpu
