#pragma once

#include "launch.h"

/// Each op of program.h on ATen. They return their output, or an undefined tensor if they have
/// none. One that involves no other rank is not called if its output has no elements. An op without
/// an overload here is refused by name.
namespace lockstep::aten {

// rowwise.cpp
at::Tensor evaluate(const op::Embed& embed, const Call& call);
at::Tensor evaluate(const op::Add& add, const Call& call);
at::Tensor evaluate(const op::Scale& scale, const Call& call);
at::Tensor evaluate(const op::SoftCap& soft, const Call& call);
at::Tensor evaluate(const op::Columns& columns, const Call& call);
at::Tensor evaluate(const op::Concat& concat, const Call& call);
at::Tensor evaluate(const op::Cast& cast, const Call& call);
at::Tensor evaluate(const op::RmsNorm& norm, const Call& call);
at::Tensor evaluate(const op::LayerNorm& norm, const Call& call);
at::Tensor evaluate(const op::Gelu& gelu, const Call& call);
at::Tensor evaluate(const op::GatedSilu& silu, const Call& call);
at::Tensor evaluate(const op::GatedGelu& gelu, const Call& call);
at::Tensor evaluate(const op::SigmoidGate& gate, const Call& call);
at::Tensor evaluate(const op::GatedHeadNorm& gated, const Call& call);
at::Tensor evaluate(const op::SelectRows& select, const Call& call);
at::Tensor evaluate(const op::StoreRows& store, const Call& call);
at::Tensor evaluate(const op::GatherRows& gather, const Call& call);
at::Tensor evaluate(const op::ReplaceRows& replace, const Call& call);
/// Along the last axis.
at::Tensor normalise(const Launch& launch, const op::RmsNorm& norm, const at::Tensor& x);
at::Tensor soft_cap(const at::Tensor& x, float cap);

// linear.cpp
at::Tensor evaluate(const op::Quantize& quantize, const Call& call);
at::Tensor evaluate(const op::Linear& linear, const Call& call);
/// a b in float32, for two matrices or two stacks of them.
at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b);
/// x[i] matrices[i]^T in float32, for matrices of one shape.
at::Tensor multiply_each(const Memory& memory, const at::Tensor& x,
                         const std::vector<Weight>& matrices);
/// What op::Quantize makes of the last axis.
at::Tensor round_to_int8(const at::Tensor& x);

// attention.cpp
at::Tensor evaluate(const op::RotaryAngles& angles, const Call& call);
at::Tensor evaluate(const op::RotaryKvWrite& write, const Call& call);
at::Tensor evaluate(const op::PagedAttention& attention, const Call& call);
at::Tensor evaluate(const op::FullAttention& attention, const Call& call);
at::Tensor evaluate(const op::LatentAttention& attention, const Call& call);

// recurrent.cpp
/// How many sequences' states op::DeltaRule copies at once.
inline constexpr int64_t kStatesAtOnce = 32;
at::Tensor evaluate(const op::CausalConvolution& convolution, const Call& call);
at::Tensor evaluate(const op::DeltaRule& rule, const Call& call);

// routing.cpp, experts.cpp, sampling.cpp
at::Tensor evaluate(const op::Route& route, const Call& call);
at::Tensor evaluate(const op::Experts& experts, const Call& call);
at::Tensor evaluate(const op::Sample& sample, const Call& call);
at::Tensor evaluate(const op::KeepTokens& keep, const Call& call);

// collectives.cpp
at::Tensor evaluate(const op::AllReduce& reduce, const Call& call);
at::Tensor evaluate(const op::AllGather& gather, const Call& call);
at::Tensor evaluate(const op::AllToAll& exchange, const Call& call);
at::Tensor evaluate(const op::JoinRows& join, const Call& call);

}  // namespace lockstep::aten
