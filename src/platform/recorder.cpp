#include "lockstep/plugin/recorder.h"

namespace lockstep {
namespace {

bool changes_nothing(const Op& op, int group_size) {
  if (const auto* scale = std::get_if<op::Scale>(&op.operation)) return scale->factor == 1;
  if (const auto* columns = std::get_if<op::Columns>(&op.operation))
    return columns->count == columns->period;
  return op.is_collective() && group_size == 1;
}

}  // namespace

Recorder::Recorder(Dtype compute_dtype, int max_rows, int rank, int group_size)
    : compute_dtype_(compute_dtype),
      program_{.max_rows = max_rows, .rank = rank, .group_size = group_size} {}

Value Recorder::record(Operation operation, std::vector<Value> inputs) {
  Op op{std::move(operation), std::move(inputs)};
  if (changes_nothing(op, program_.group_size)) return op.inputs.at(0);

  OpInputs in{.compute = compute_dtype_, .rank = program_.rank, .group_size = program_.group_size};
  for (const Value input : op.inputs)
    in.types.push_back(program_.values.at(static_cast<size_t>(input)));
  const auto output_of = [&](const auto& kind) -> std::optional<ValueType> {
    return kind.output(in);
  };
  if (const std::optional<ValueType> output = std::visit(output_of, op.operation)) {
    op.output = static_cast<Value>(program_.values.size());
    program_.values.push_back(*output);
  }
  return program_.ops.emplace_back(std::move(op)).output.value_or(kNoValue);
}

Value Recorder::operand(Value x, Dtype matrices) {
  if (matrices != Dtype::kI8) return x;
  if (const auto earlier = quantized_.find(x); earlier != quantized_.end()) return earlier->second;
  return quantized_[x] = record(op::Quantize{}, {x});
}

Value Recorder::linear(Value x, const op::Linear& linear) {
  std::vector<Value> inputs = {operand(x, linear.matrix.dtype)};
  if (!linear.adapters.empty()) inputs.push_back(x);
  return record(linear, std::move(inputs));
}

}  // namespace lockstep
