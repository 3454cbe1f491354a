#pragma once

#include "kernels/rowwise.h"
#include "program/lowering.h"

/// How each op becomes stages. One without an overload here is refused by name.
namespace lockstep::gpu {

[[noreturn]] inline void refuse(Dtype dtype) {
  throw InvalidArgument("the platform cuda has no " + std::string(to_string(dtype)) +
                        "; it computes in bfloat16");
}

/// Of an op::GatedSilu, an op::GatedGelu or an op::Experts.
Activation activation_of(const Op& op);
/// What an op::Columns picks from its input.
ColumnView picked_by(const Lowering& l, const Op& op);
HeadNorm head_norm(const Lowering& l, const std::optional<op::RmsNorm>& norm);

/// A stage that is one launcher, which takes a bound on the rows.
template <typename Argument>
void add_kernel(Lowering& l, void (*run)(Driver&, const Argument&, int), const Argument& argument,
                Rows rows) {
  l.add([=, &driver = l.driver()](const Extent& extent) {
    run(driver, argument, rows.bound(extent));
  });
}

/// These may take further ops along, and return how many they took in all.
size_t lower_fused(Lowering& l, std::span<const Op> ops, const op::Add& add);
size_t lower_fused(Lowering& l, std::span<const Op> ops, const op::Linear& linear);

void lower_op(Lowering& l, const Op& op, const op::Embed& embedding);
void lower_op(Lowering& l, const Op& op, const op::Scale& scale);
void lower_op(Lowering& l, const Op& op, const op::SoftCap& soft);
void lower_op(Lowering& l, const Op& op, const op::Columns& columns);
void lower_op(Lowering& l, const Op& op, const op::Concat& concat);
void lower_op(Lowering& l, const Op& op, const op::Cast& cast);
void lower_op(Lowering& l, const Op& op, const op::RmsNorm& norm);
void lower_op(Lowering& l, const Op& op, const op::LayerNorm& norm);
void lower_op(Lowering& l, const Op& op, const op::Gelu& gelu);
void lower_op(Lowering& l, const Op& op, const op::GatedSilu& silu);
void lower_op(Lowering& l, const Op& op, const op::GatedGelu& gelu);
void lower_op(Lowering& l, const Op& op, const op::SigmoidGate& gate);
void lower_op(Lowering& l, const Op& op, const op::GatedHeadNorm& gated);
void lower_op(Lowering& l, const Op& op, const op::SelectRows& select);
void lower_op(Lowering& l, const Op& op, const op::StoreRows& store);
void lower_op(Lowering& l, const Op& op, const op::GatherRows& gather);
void lower_op(Lowering& l, const Op& op, const op::ReplaceRows& replace);
void lower_op(Lowering& l, const Op& op, const op::Sample& sampling);
void lower_op(Lowering& l, const Op& op, const op::KeepTokens& keep);

void lower_op(Lowering& l, const Op& op, const op::RotaryAngles& angles);
void lower_op(Lowering& l, const Op& op, const op::RotaryKvWrite& write);
void lower_op(Lowering& l, const Op& op, const op::PagedAttention& attention);
void lower_op(Lowering& l, const Op& op, const op::FullAttention& attention);
void lower_op(Lowering& l, const Op& op, const op::LatentAttention& attention);

void lower_op(Lowering& l, const Op& op, const op::CausalConvolution& convolution);
void lower_op(Lowering& l, const Op& op, const op::DeltaRule& rule);

void lower_op(Lowering& l, const Op& op, const op::Route& routing);
void lower_op(Lowering& l, const Op& op, const op::Experts& experts);

void lower_op(Lowering& l, const Op& op, const op::AllReduce& reduce);
void lower_op(Lowering& l, const Op& op, const op::AllGather& gather);
void lower_op(Lowering& l, const Op& op, const op::AllToAll& exchange);
void lower_op(Lowering& l, const Op& op, const op::JoinRows& join);

/// Room for a matrix of which each member of a group has some columns, as the kernels' Share says.
/// Whole padded rows travel, so that every message is contiguous.
class SharedColumns {
 public:
  /// Every `period` shares, the columns start again from 0.
  SharedColumns(Lowering& l, std::span<const int64_t> widths, size_t period, int element_bytes,
                int64_t max_rows);

  /// Each member gives the same `rows` of its share to all.
  void all_gather(Backend& group, const Matrix& own, int rows) const;
  /// Member i gets the i-th `rows` of `own`.
  void all_to_all(Backend& group, const Matrix& own, int rows) const;
  /// The argument of the kernel that joins the shares, for the caller to complete.
  ShareJoin join(int rows, const Matrix& to) const;
  /// The shares as one tall matrix, if all are as wide as the first.
  Matrix stacked() const { return {memory_, padded(shares_[0].width), shares_[0].width}; }
  const Share* table() const { return table_; }

 private:
  TensorView message(std::byte* start, int64_t elements, const Backend& group) const;
  std::vector<TensorView> arrivals(const Backend& group, int rows) const;

  std::vector<Share> shares_;
  int element_bytes_;
  const Share* table_;
  std::byte* memory_;
};

}  // namespace lockstep::gpu
