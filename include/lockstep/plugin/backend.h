#pragma once

#include <span>
#include <string>

#include "lockstep/export.h"
#include "lockstep/tensor.h"

namespace lockstep {

enum class ReduceOp : uint8_t { kSum, kMin, kMax, kProduct };

/// The communicator of one group. Lists hold one view per member, in rank order; views may be
/// strided or empty.
class LOCKSTEP_API Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// `input` may be `outputs[rank()]` itself.
  virtual void all_gather(std::span<const TensorView> outputs, const TensorView& input) = 0;
  virtual void all_to_all(std::span<const TensorView> outputs,
                          std::span<const TensorView> inputs) = 0;
  /// `input` may be `output` itself.
  virtual void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) = 0;
};

}  // namespace lockstep
