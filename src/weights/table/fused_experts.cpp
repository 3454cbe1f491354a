#include "weights/table/fused_experts.h"

#include "base/error.h"
#include "weights/table/inspection.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kGateAndUp = ".experts.gate_up_proj";
constexpr std::string_view kDown = ".experts.down_proj";

Shape without_first_axis(const Shape& shape) { return {shape[1], shape[2]}; }

NamedTensor cut_out(const ExpertMatrix& matrix, const Box& box, const TensorView& values) {
  const Box place{{matrix.expert, matrix.first_row, 0}, {1, matrix.shape[0], matrix.shape[1]}};
  const std::optional<Box> common = intersect(box, place);
  if (!common) {
    return {matrix.name, TensorView::contiguous(nullptr, values.dtype, {0, 0}),
            NamedTensor::Shard{matrix.shape, {0, 0}}};
  }
  const TensorView part = slice(values, common->relative_to(box));
  return {matrix.name,
          {part.data, part.dtype, without_first_axis(part.shape), without_first_axis(part.strides),
           part.device},
          NamedTensor::Shard{matrix.shape, without_first_axis(common->relative_to(place).offset)}};
}

}  // namespace

std::string expert_name(std::string_view block, int64_t expert, std::string_view matrix) {
  return fmt::format("{}.experts.{}.{}.weight", block, expert, matrix);
}

bool is_fused(std::string_view name) { return name.ends_with(kGateAndUp) || name.ends_with(kDown); }

std::vector<ExpertMatrix> matrices_of(std::string_view name, const Shape& shape, int64_t expert) {
  const bool is_down = name.ends_with(kDown);
  if (shape.ndim() != 3 || shape.numel() == 0 || (!is_down && shape[1] % 2 != 0)) {
    fail<InvalidArgument>("{} has the shape {}, but fused experts are [experts, {}, inputs]", name,
                          to_string(shape), is_down ? "outputs" : "2 x outputs");
  }
  const std::string_view block = name.substr(0, name.rfind(".experts."));
  const auto [gate, up, down] = kExpertMatrices;
  if (is_down) return {{expert_name(block, expert, down), without_first_axis(shape), expert, 0}};
  const Shape half{shape[1] / 2, shape[2]};
  return {{expert_name(block, expert, gate), half, expert, 0},
          {expert_name(block, expert, up), half, expert, half[0]}};
}

std::vector<ExpertMatrix> matrices_of(std::string_view name, const Shape& shape) {
  std::vector<ExpertMatrix> matrices = matrices_of(name, shape, 0);
  for (int64_t expert = 1; expert < shape[0]; ++expert)
    std::ranges::move(matrices_of(name, shape, expert), std::back_inserter(matrices));
  return matrices;
}

std::vector<NamedTensor> unfuse(const NameRules& rules, const NamedTensor& tensor) {
  const TensorPart part = describe(rules, tensor);
  if (!is_fused(part.name)) return {tensor};
  std::vector<NamedTensor> tensors;
  for (const ExpertMatrix& matrix : matrices_of(part.name, part.shape))
    tensors.push_back(cut_out(matrix, part.box, tensor.values));
  return tensors;
}

}  // namespace lockstep::weights
