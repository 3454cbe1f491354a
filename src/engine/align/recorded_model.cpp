#include "engine/align/recorded_model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/align/op_parts.h"
#include "models/model.h"
#include "weights/table/fused_experts.h"
#include "weights/table/names.h"

namespace lockstep::engine {
namespace {

std::string name_of(const Op& op) {
  return std::visit([](const auto& kind) { return std::string(kind.kName); }, op.operation);
}

// A convolution's kernel is [channels, 1, taps].
TensorView as_matrix(TensorView view) {
  if (view.ndim() < 3) return view;
  view.shape = {view.shape[0], view.shape[2]};
  view.strides = {view.strides[0], view.strides[2]};
  return view;
}

TensorView transposed(TensorView matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

}  // namespace

RecordedModel::RecordedModel(const ModelOps::Options& options, const Platform& platform)
    : spec_(models::read_model_spec(options.folder)),
      precision_(spec_.precision({.dtype = options.dtype, .quantization = options.quantization})),
      context_(platform,
               {.dtype = options.dtype,
                .kv_cache_dtype = options.kv_cache_dtype,
                .max_model_len = spec_.has_long_rope ? options.max_model_len : std::nullopt,
                .platform = options.platform},
               0, {}, models::name_rules(spec_.expert_layout),
               {options.dtype, Quantization::kNone}) {
  if (precision_.is_int8)
    fail<InvalidArgument>("an int8 engine quantises its activations too, which align does not");
  if (spec_.has_long_rope) longest_ = options.max_model_len.value_or(spec_.positions);
  const Value hidden = record();
  index_parameters(options.parameters);
  std::vector<Op> recorded;
  for (const Op& op : program_.ops) {
    recorded.push_back(op);
    // The attention that follows reads this op's keys and values from the cache, not as inputs.
    if (op.is<op::RotaryKvWrite>()) continue;
    describe(std::exchange(recorded, {}), *op.output > hidden);
  }
}

// Returns the last hidden state.
Value RecordedModel::record() {
  if (spec_.vision) fail<InvalidArgument>("{} has a vision encoder", spec_.architecture);
  const std::unique_ptr<models::Model> model = spec_.build(context_);
  Recorder r = context_.recorder(1);
  const Value hidden = model->record_hidden(r, models::Rows::kAll);
  model->record_logits(r, hidden);
  program_ = std::move(r).finish();
  return hidden;
}

void RecordedModel::index_parameters(const std::map<std::string, Shape>& parameters) {
  for (const auto& [given, shape] : parameters) {
    const weights::NameRules& rules = context_.table().rules();
    const std::string name = rules.canonical(given);
    holders_[name] = given;
    if (!weights::FusedExperts::is_fused(name)) continue;
    for (const weights::ExpertTensor& one : weights::FusedExperts(rules, name, shape).tensors())
      holders_[one.name] = given;
  }
  const weights::WeightTable& table = context_.table();
  for (size_t part = 0; part < table.parts().size(); ++part) {
    if (table.weight(part).shape.numel() > 0) part_at_[table.weight(part).location.offset] = part;
  }
}

void RecordedModel::describe(std::vector<Op> recorded, bool is_in_head) {
  const OpParts parts(recorded);
  const Value output = *recorded.back().output;
  ModelOps::Op op{.name = recorded.size() > 1 ? "Attention" : name_of(recorded[0]),
                  .settings = parts.settings,
                  .dtype = type(output).dtype,
                  .width = type(output).width,
                  .is_in_head = is_in_head};
  for (const Value input : recorded[0].inputs) op.inputs.push_back(producers_.at(input));
  std::vector<size_t>& own_parts = parts_.emplace_back();
  for (const Weight* weight : parts.weights) {
    own_parts.push_back(part_at_.at(weight->location.offset));
    const auto& [name, shape, box] = context_.table().parts()[own_parts.back()];
    const auto holder = holders_.find(name);
    if (holder == holders_.end()) fail<InvalidArgument>("the model lacks the parameter {}", name);
    if (std::ranges::count(op.parameters, holder->second) > 0) continue;
    if (coding(name, shape) != Coding::kNone) op.quantized.push_back(op.parameters.size());
    op.parameters.push_back(holder->second);
  }
  if (recorded[0].is<op::Linear>())
    op.first_row = context_.table().parts()[own_parts[0]].box.offset[0];
  producers_[output] = ops_.size();
  ops_.push_back(std::move(op));
  recorded_.push_back(std::move(recorded));
}

void RecordedModel::check_length(int length) const {
  if (!longest_ || length <= *longest_) return;
  fail<InvalidArgument>(
      "a sequence has {} tokens, but max_model_len is {}. It chooses this model's rope, so give "
      "align the same as the engine",
      length, *longest_);
}

std::vector<TensorView> RecordedModel::weight_values(size_t op,
                                                     std::span<const TensorView> parameters) const {
  const std::vector<std::string>& names = ops_[op].parameters;
  if (parameters.size() != names.size())
    fail<InvalidArgument>("this {} takes {} parameters", ops_[op].name, names.size());
  const weights::NameRules& rules = context_.table().rules();
  std::map<std::string, TensorView> tensors;
  for (size_t i = 0; i < names.size(); ++i) {
    for (const NamedTensor& tensor : weights::unfuse(rules, {names[i], parameters[i]}))
      tensors[rules.canonical(tensor.name)] = tensor.values;
  }
  std::vector<TensorView> values;
  for (const size_t part : parts_[op]) {
    const auto& [name, shape, box] = context_.table().parts()[part];
    const TensorView whole = tensors[name];
    if (whole.shape != shape) {
      fail<InvalidArgument>("{} has the shape {}, but the config says {}", name,
                            to_string(whole.shape), to_string(shape));
    }
    const bool is_turned =
        context_.table().layout(part) == weights::WeightTable::Layout::kTransposed;
    const TensorView own = as_matrix(slice(whole, box));
    values.push_back(is_turned ? transposed(own) : own);
  }
  return values;
}

}  // namespace lockstep::engine
