#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu/kernels/kernel_set.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/thread_team.h"
#include "cpu/stages/batch_index.h"
#include "lockstep/plugin/platform.h"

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

  Matrix columns(int64_t first, int64_t count) const {
    Matrix part{at(0, first), stride, type};
    part.type.width = count;
    return part;
  }

  /// Quantised rows travel as their bytes.
  TensorView view(Range rows) const {
    const size_t element = size_of(type.dtype);
    const auto width = static_cast<int64_t>(row_bytes(type.dtype, type.width) / element);
    return {at(rows.begin, 0),
            type.dtype,
            {rows.size(), width},
            {static_cast<int64_t>(stride / element), 1}};
  }
};

/// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
constexpr size_t row_stride(const ValueType& type) {
  return (ceil_div(row_bytes(type.dtype, type.width), kCacheLine) | 1) * kCacheLine;
}

/// Lays an op's inner matrices one after another. Without memory, it only counts.
class Workspace {
 public:
  explicit Workspace(std::byte* memory = nullptr) : memory_(memory) {}

  Matrix take(int64_t rows, Dtype dtype, int64_t width) {
    const ValueType type{dtype, width};
    const Matrix matrix{memory_ != nullptr ? memory_ + bytes_ : nullptr, row_stride(type), type};
    bytes_ += rows * matrix.stride;
    return matrix;
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  size_t bytes_ = 0;
};

/// One launch, as its stages see it.
struct Launch {
  const Batch& batch;
  const BatchIndex& index;
  int rank = 0;
  int group_size = 1;

  Range rows_of(const Matrix& matrix) const {
    const int64_t rows = matrix.type.output_rows ? std::ssize(batch.output_rows) : batch.rows();
    return matrix.type.own_rows ? even_share(rows, group_size, rank) : Range{0, rows};
  }
};

/// What the thread team does between two barriers: one op, or several that were fused.
class Stage {
 public:
  virtual ~Stage() = default;

  /// Every thread calls it, each with its own `scratch` of scratch_floats(). It allocates nothing.
  virtual void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) = 0;
  virtual size_t scratch_floats() const { return 0; }

  virtual std::string_view name() const = 0;
  /// The work that it did in the launch that it has just run.
  virtual Work work(const Launch& /*launch*/) const { return {}; }

  /// The first memory that a member streams in, which it may prefetch in the stages before.
  virtual std::span<const std::byte> first_weights(int /*member*/) const { return {}; }
  virtual void prefetch_afterwards(const Stage& /*next*/) {}
};

/// What a stage is made from.
struct StageContext {
  const Program& program;
  const CompileOptions& options;
  const KernelSet& kernels;
  const Memory& memory;
  std::span<const Matrix> matrices;
  std::byte* workspace = nullptr;
  int threads = 1;

  const Matrix& input(const Op& op, size_t index = 0) const { return matrix(op.inputs[index]); }
  const Matrix& output(const Op& op) const { return matrix(*op.output); }
  const Matrix& matrix(Value value) const { return matrices[static_cast<size_t>(value)]; }
  const float* vector(const Weight& weight) const { return memory.address<float>(weight.location); }
  Norm resolve(const op::RmsNorm& norm) const {
    return {vector(norm.scale), norm.epsilon, norm.offset};
  }
};

using StagePtr = std::unique_ptr<Stage>;
using Stages = std::vector<StagePtr>;

/// out = in x matrix^T + bias
struct Projection {
  Matrix in;
  op::Linear linear;
  Matrix out;
};

/// Consecutive ops that were fused, or one op.
using OpGroup = std::span<const Op>;

/// Whether rowwise.cpp has a kernel for the op, which computes one row of its output at a time.
bool is_rowwise(const Op& op);
StagePtr make_rowwise(const StageContext& context, OpGroup ops);
StagePtr make_collective(const StageContext& context, const Op& op);
/// Linear ops on one input, and perhaps the activation that alone reads them.
void add_linear(const StageContext& context, OpGroup ops, Stages& stages);
size_t linear_workspace(const Program& program, OpGroup ops);

/// Every other op has an overload of add_stages(), or is refused.
void add_stages(const StageContext&, const Op&, const op::RotaryKvWrite&, Stages&);
void add_stages(const StageContext&, const Op&, const op::PagedAttention&, Stages&);
void add_stages(const StageContext&, const Op&, const op::FullAttention&, Stages&);
void add_stages(const StageContext&, const Op&, const op::LatentAttention&, Stages&);
void add_stages(const StageContext&, const Op&, const op::CausalConvolution&, Stages&);
void add_stages(const StageContext&, const Op&, const op::DeltaRule&, Stages&);
void add_stages(const StageContext&, const Op&, const op::Experts&, Stages&);
void add_stages(const StageContext&, const Op&, const op::Sample&, Stages&);
/// One that keeps something between its stages also says how much.
size_t workspace_bytes(const Program&, const Op&, const op::FullAttention&);
size_t workspace_bytes(const Program&, const Op&, const op::LatentAttention&);
size_t workspace_bytes(const Program&, const Op&, const op::Experts&);

/// Latent attention is built from these two. The projections all have the same rows.
StagePtr make_projections(const StageContext& context, std::span<const Projection> projections);
StagePtr make_attention(const StageContext& context, const op::PagedAttention& attention,
                        const Matrix& queries, const Matrix& out);

}  // namespace lockstep::cpu
