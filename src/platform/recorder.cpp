#include "platform/recorder.h"

#include <numeric>

#include "base/error.h"

namespace lockstep {

Recorder::Recorder(Dtype compute_dtype, int max_rows, int rank, int group_size)
    : compute_dtype_(compute_dtype),
      program_{.max_rows = max_rows, .rank = rank, .group_size = group_size} {}

Value Recorder::embed(const op::Embed& embed) {
  return record(embed, {}, {.width = embed.table.shape[1]});
}

Value Recorder::add(Value a, Value b) {
  check_invariant(program_.type(a).width == program_.type(b).width, "terms have one width");
  return record(op::Add{}, {a, b}, program_.type(a));
}

Value Recorder::scale(Value x, float factor) {
  if (factor == 1) return x;
  return record(op::Scale{factor}, {x}, program_.type(x));
}

Value Recorder::concat(Value a, Value b) {
  ValueType type = program_.type(a);
  type.width += program_.type(b).width;
  return record(op::Concat{}, {a, b}, type);
}

Value Recorder::cast(Value x) { return record(op::Cast{}, {x}, compute_type(x)); }

Value Recorder::rms_norm_in_float32(Value x, const op::RmsNorm& norm) {
  return record(norm, {x}, program_.type(x));
}

Value Recorder::rms_norm(Value x, const op::RmsNorm& norm) {
  return record(norm, {x}, compute_type(x));
}

Value Recorder::layer_norm(Value x, const op::LayerNorm& norm) {
  return record(norm, {x}, compute_type(x));
}

Value Recorder::layer_norm_in_float32(Value x, const op::LayerNorm& norm) {
  return record(norm, {x}, program_.type(x));
}

Value Recorder::linear(Value x, const op::Linear& linear) {
  std::vector<Value> inputs = {operand(x, linear.matrix.dtype)};
  if (!linear.adapters.empty()) inputs.push_back(x);
  const ValueType input = program_.type(inputs[0]);
  check_invariant(input.dtype == linear.matrix.dtype && input.width == linear.matrix.shape[1],
                  "a matrix fits its input");
  return record(linear, std::move(inputs), float_type(x, linear.matrix.shape[0]));
}

Value Recorder::gelu(Value x) { return record(op::Gelu{}, {x}, compute_type(x)); }

Value Recorder::gated_silu(Value gate, Value up) {
  return record(op::GatedSilu{}, {gate, up}, compute_type(gate));
}

Value Recorder::rotary_angles(const op::RotaryAngles& angles) {
  return record(angles, {}, {.width = 2 * std::ssize(angles.frequencies)});
}

Value Recorder::rotary_kv_write(Value q, Value k, Value v, Value angles,
                                const op::RotaryKvWrite& write) {
  return record(write, {q, k, v, angles}, compute_type(q));
}

Value Recorder::paged_attention(Value q, const op::PagedAttention& attention) {
  return record(attention, {q}, compute_type(q));
}

Value Recorder::full_attention(Value q, Value k, Value v, const op::FullAttention& attention) {
  return record(attention, {q, k, v}, compute_type(q));
}

Value Recorder::latent_attention(Value q, Value kv, Value angles,
                                 const op::LatentAttention& attention) {
  ValueType type{.dtype = compute_dtype_};
  for (const auto& head : attention.heads) type.width += head.from_latent.shape[0];
  return record(attention, {q, kv, angles}, type);
}

Value Recorder::route(Value logits, const op::Route& route) {
  return record(route, {logits}, float_type(logits, int64_t{2} * route.top_k));
}

Value Recorder::experts(Value x, Value routes, const op::Experts& experts, Dtype matrices) {
  ValueType type = float_type(x, program_.type(x).width);
  type.own_rows = program_.group_size > 1;
  return record(experts, {operand(x, matrices), routes}, type);
}

Value Recorder::select_rows(Value x) {
  ValueType type = program_.type(x);
  type.output_rows = true;
  return record(op::SelectRows{}, {x}, type);
}

void Recorder::store_rows(Value x, Location destination) {
  program_.ops.push_back({op::StoreRows{destination}, {x}});
}

Value Recorder::gather_rows(Location source, int64_t width) {
  return record(op::GatherRows{source}, {}, {.width = width});
}

Value Recorder::replace_rows(Value x, Location source) {
  return record(op::ReplaceRows{source}, {x}, program_.type(x));
}

void Recorder::sample(std::vector<Value> logits, const op::Sample& sample) {
  check_invariant(!sample.slots, "a Sample with slots has an output");
  program_.ops.push_back({sample, std::move(logits)});
}

Value Recorder::sample_tokens(std::vector<Value> logits, const op::Sample& sample) {
  check_invariant(sample.slots.has_value(), "only a Sample with slots has an output");
  const ValueType type = float_type(logits.front(), 1);
  return record(sample, std::move(logits), type);
}

void Recorder::keep_tokens(Value tokens, Location slots) {
  check_invariant(!program_.type(tokens).own_rows, "every rank keeps every token");
  program_.ops.push_back({op::KeepTokens{slots}, {tokens}});
}

Value Recorder::all_reduce(Value x) {
  if (program_.group_size == 1) return x;
  return record(op::AllReduce{}, {x}, program_.type(x));
}

Value Recorder::all_gather(Value x, const std::vector<int64_t>& widths) {
  if (program_.group_size == 1) return x;
  return record(op::AllGather{widths}, {x}, joined_type(x, widths));
}

Value Recorder::all_to_all(Value x, const std::vector<int64_t>& widths) {
  if (program_.group_size == 1) return x;
  ValueType type = joined_type(x, widths);
  type.own_rows = true;
  return record(op::AllToAll{widths}, {x}, type);
}

Value Recorder::join_rows(Value x) {
  if (program_.group_size == 1) return x;
  ValueType type = program_.type(x);
  type.own_rows = false;
  return record(op::JoinRows{}, {x}, type);
}

Value Recorder::operand(Value x, Dtype matrices) {
  if (matrices != Dtype::kI8) return x;
  if (const auto earlier = quantized_.find(x); earlier != quantized_.end()) return earlier->second;
  ValueType type = program_.type(x);
  type.dtype = Dtype::kI8;
  return quantized_[x] = record(op::Quantize{}, {x}, type);
}

ValueType Recorder::float_type(Value rows_like, int64_t width) const {
  ValueType type = program_.type(rows_like);
  type.dtype = Dtype::kF32;
  type.width = width;
  return type;
}

Value Recorder::record(Operation operation, std::vector<Value> inputs, ValueType type) {
  const auto output = static_cast<Value>(program_.values.size());
  program_.values.push_back(type);
  program_.ops.push_back({std::move(operation), std::move(inputs), output});
  return output;
}

ValueType Recorder::compute_type(Value like) const {
  ValueType type = program_.type(like);
  type.dtype = compute_dtype_;
  return type;
}

ValueType Recorder::joined_type(Value x, const std::vector<int64_t>& widths) const {
  ValueType type = program_.type(x);
  check_invariant(std::ssize(widths) == program_.group_size && widths[program_.rank] == type.width,
                  "a collective knows every rank's width");
  type.width = std::reduce(widths.begin(), widths.end());
  return type;
}

}  // namespace lockstep
