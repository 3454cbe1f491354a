#pragma once

#include <memory>
#include <span>

#include "cpu/kernels/kernel_set.h"
#include "cpu/memory.h"
#include "cpu/thread_team.h"
#include "lockstep/plugin/backend.h"
#include "lockstep/plugin/batch.h"
#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

/// Where a value lies in the scratch memory.
struct Matrix {
  std::byte* data = nullptr;
  size_t stride = 0;  ///< In bytes.
  ValueType type;

  template <typename T = float>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }

  std::byte* at(int64_t row_index, int64_t column) const {
    return row<std::byte>(row_index) + column * size_of(type.dtype);
  }
};

/// One launch, as its stages see it.
struct Step {
  const Batch& batch;
  /// The batch's chunks, cut so that each lies inside one KV block.
  std::span<const Chunk> segments;
  Range own_rows;

  Range rows_of(const Matrix& matrix) const {
    return matrix.type.own_rows ? own_rows : Range{0, batch.rows()};
  }
};

/// What the team does between two barriers: one op, or several that were fused.
class Stage {
 public:
  virtual ~Stage() = default;

  /// Every member calls it, each with scratch_floats() of its own. It allocates nothing.
  virtual void run(const Step& step, ThreadTeam::Member& member, float* scratch) = 0;
  virtual size_t scratch_floats() const { return 0; }

  /// The first memory that this stage streams in, which the stages before it may prefetch.
  virtual std::span<const std::byte> first_weights() const { return {}; }
  virtual void prefetch_afterwards(std::span<const std::byte> /*weights*/) {}
};

/// What a stage is made from.
struct StageContext {
  const Program& program;
  const KernelSet& kernels;
  const Memory& memory;
  std::span<const Matrix> matrices;
  Backend* group = nullptr;
  int threads = 1;

  const Matrix& input(const Op& op, size_t index = 0) const { return matrix(op.inputs[index]); }
  const Matrix& output(const Op& op) const { return matrix(*op.output); }
  const Matrix& matrix(Value value) const { return matrices[static_cast<size_t>(value)]; }
};

using StagePtr = std::unique_ptr<Stage>;

/// Linear ops on one input.
StagePtr make_linear(const StageContext& context, std::span<const Op> ops);
/// Linear, Linear and the GatedSilu of the two.
StagePtr make_gated_linear(const StageContext& context, std::span<const Op> ops);
/// Ops that compute each row of their output from the same row of their inputs.
StagePtr make_rowwise(const StageContext& context, std::span<const Op> ops);
StagePtr make_rotary_kv_write(const StageContext& context, const Op& op);
StagePtr make_attention(const StageContext& context, const Op& op);
StagePtr make_collective(const StageContext& context, const Op& op);
StagePtr make_sample(const StageContext& context, const Op& op);

}  // namespace lockstep::cpu
