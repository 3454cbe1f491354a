#include "weights/table/fused_experts.h"

#include "base/error.h"
#include "base/range.h"
#include "weights/table/inspection.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kExperts = ".experts.";
constexpr std::string_view kBias = "_bias";

std::string_view without_bias(std::string_view name) {
  return name.ends_with(kBias) ? name.substr(0, name.size() - kBias.size()) : name;
}

bool is_gate_and_up(std::string_view name) {
  return without_bias(name).ends_with(".experts.gate_up_proj");
}

Shape without_first_axis(const Shape& shape) {
  return Shape(std::span(shape.begin() + 1, shape.end()));
}

}  // namespace

std::vector<std::string> expert_tensors(std::string_view block, int64_t expert, bool has_bias) {
  std::vector<std::string> names;
  for (const std::string_view kind : {"weight", "bias"}) {
    for (const std::string_view matrix : {"gate_proj", "up_proj", "down_proj"})
      names.push_back(fmt::format("{}{}{}.{}.{}", block, kExperts, expert, matrix, kind));
    if (!has_bias) break;
  }
  return names;
}

std::optional<std::string_view> experts_module(std::string_view name) {
  const size_t at = name.rfind(kExperts);
  if (at == std::string_view::npos) return std::nullopt;
  return name.substr(0, at + kExperts.size() - 1);
}

bool FusedExperts::is_fused(std::string_view name) {
  return is_gate_and_up(name) || without_bias(name).ends_with(".experts.down_proj");
}

FusedExperts::FusedExperts(const NameRules& rules, std::string name, const Shape& shape)
    : name_(std::move(name)),
      is_bias_(name_.ends_with(kBias)),
      is_interleaved_(rules.experts == ExpertLayout::kInterleaved),
      is_transposed_(is_interleaved_ && !is_bias_),
      joined_(is_gate_and_up(name_) ? 2 : 1),
      shape_(outputs_first(shape)) {
  if (shape.ndim() == (is_bias_ ? 2 : 3) && shape.numel() > 0 && shape_[1] % joined_ == 0) return;
  const std::string_view outputs = joined_ == 2 ? "2 x outputs" : "outputs";
  fail<InvalidArgument>("{} has the shape {}, but fused experts are [experts, {}{}{}]", name_,
                        to_string(shape), is_transposed_ ? "inputs, " : "", outputs,
                        is_transposed_ || is_bias_ ? "" : ", inputs");
}

Shape FusedExperts::outputs_first(Shape axes) const {
  if (is_transposed_) std::swap(axes[1], axes[2]);
  return axes;
}

std::vector<ExpertTensor> FusedExperts::tensors_of(int64_t expert) const {
  const std::vector<std::string> names =
      expert_tensors(std::string_view(name_).substr(0, name_.rfind(kExperts)), expert, is_bias_);
  const auto [gate, up, down] = std::tie(names.end()[-3], names.end()[-2], names.back());
  Shape each = without_first_axis(shape_);
  if (joined_ == 1) return {{down, each, expert}};
  each[0] /= 2;
  if (is_interleaved_) return {{gate, each, expert, 0, 2}, {up, each, expert, 1, 2}};
  return {{gate, each, expert, 0}, {up, each, expert, each[0]}};
}

std::vector<ExpertTensor> FusedExperts::tensors() const {
  std::vector<ExpertTensor> all;
  for (int64_t expert = 0; expert < shape_[0]; ++expert)
    std::ranges::move(tensors_of(expert), std::back_inserter(all));
  return all;
}

Shape FusedExperts::shape_for(int64_t experts, const Shape& each) const {
  if (is_bias_) return {experts, joined_ * each[0]};
  return outputs_first({experts, joined_ * each[0], each[1]});
}

NamedTensor FusedExperts::cut_out(const ExpertTensor& tensor, Box box, TensorView values) const {
  for (Shape* axes : {&box.offset, &box.extent, &values.shape, &values.strides})
    *axes = outputs_first(*axes);
  const auto outputs_before = [&](int64_t fused) {
    const int64_t past = std::max<int64_t>(fused - tensor.first_output, 0);
    return std::min(ceil_div(past, tensor.output_step), tensor.shape[0]);
  };
  const Range outputs{outputs_before(box.offset[1]), outputs_before(box.offset[1] + box.extent[1])};
  const int64_t entry = tensor.expert - box.offset[0];
  if (outputs.empty() || entry < 0 || entry >= box.extent[0]) {
    const Shape zeros = Shape::filled(tensor.shape.ndim(), 0);
    return {tensor.name, TensorView::contiguous(nullptr, values.dtype, zeros),
            NamedTensor::Shard{tensor.shape, zeros}};
  }
  const int64_t first = tensor.first_output + outputs.begin * tensor.output_step - box.offset[1];
  TensorView part = values.narrow(0, entry, 1).narrow(1, first, 1);
  part.shape = without_first_axis(part.shape);
  part.strides = without_first_axis(part.strides);
  part.shape[0] = outputs.size();
  part.strides[0] *= tensor.output_step;
  Shape offset = without_first_axis(box.offset);
  offset[0] = outputs.begin;
  return {tensor.name, part, NamedTensor::Shard{tensor.shape, offset}};
}

std::vector<NamedTensor> unfuse(const NameRules& rules, const NamedTensor& tensor) {
  const TensorPart part = describe(rules, tensor);
  if (!FusedExperts::is_fused(part.name)) return {tensor};
  const FusedExperts fused(rules, part.name, part.shape);
  std::vector<NamedTensor> tensors;
  for (const ExpertTensor& one : fused.tensors())
    tensors.push_back(fused.cut_out(one, part.box, tensor.values));
  return tensors;
}

}  // namespace lockstep::weights
