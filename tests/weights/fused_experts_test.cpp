#include "weights/table/fused_experts.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <numeric>
#include <random>

#include "lockstep/plugin/box.h"

namespace lockstep::weights {
namespace {

constexpr int64_t kFusedExperts = 3;
constexpr int64_t kOutputs = 5;
constexpr int64_t kInputs = 4;

// Where transformers keeps an element of the gate (half 0) or of up (half 1).
int64_t fused_index(ExpertLayout layout, int64_t expert, int64_t half, int64_t output,
                    int64_t input) {
  if (layout == ExpertLayout::kStacked)
    return ((expert * 2 + half) * kOutputs + output) * kInputs + input;
  return (expert * kInputs + input) * 2 * kOutputs + 2 * output + half;
}

RC_GTEST_PROP(FusedExperts, AnyShardGivesEachOfItsElementsToTheRightMatrix,
              (uint32_t seed, bool is_stacked)) {
  std::mt19937 random(seed);
  const ExpertLayout layout = is_stacked ? ExpertLayout::kStacked : ExpertLayout::kInterleaved;
  const Shape shape = is_stacked ? Shape{kFusedExperts, 2 * kOutputs, kInputs}
                                 : Shape{kFusedExperts, kInputs, 2 * kOutputs};
  std::vector<float> indices(shape.numel());
  std::iota(indices.begin(), indices.end(), 0.0F);
  Box box = Box::whole(shape);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t start = random() % shape[axis];
    box = box.narrow(axis, start, 1 + random() % (shape[axis] - start));
  }
  const TensorView values = slice(TensorView::contiguous(indices.data(), Dtype::kF32, shape), box);
  const std::vector<NamedTensor> matrices =
      unfuse({.experts = layout},
             {"mlp.experts.gate_up_proj", values, NamedTensor::Shard{shape, box.offset}});

  int64_t elements = 0;
  for (int64_t i = 0; i < std::ssize(matrices); ++i) {
    const auto& [name, part, shard] = matrices[i];
    RC_ASSERT(name == expert_tensors("mlp", i / 2, false)[i % 2]);
    for (int64_t k = 0; k < part.numel(); ++k, ++elements) {
      const int64_t row = k / part.shape[1];
      const int64_t column = k % part.shape[1];
      const float found =
          static_cast<const float*>(part.data)[row * part.strides[0] + column * part.strides[1]];
      RC_ASSERT(found == fused_index(layout, i / 2, i % 2, shard->offset[0] + row,
                                     shard->offset[1] + column));
    }
  }
  RC_ASSERT(elements == box.numel());
}

}  // namespace
}  // namespace lockstep::weights
