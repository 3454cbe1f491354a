#include "engine/align/op_runner.h"

#include <fmt/ranges.h>

#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/align/passes.h"

namespace lockstep::engine {
namespace {

constexpr size_t kAddresses = size_t{64} << 30;  // Only what a call needs is committed.
constexpr size_t kRowsAlignment = 4096;
constexpr int kMaxRows = 2048;  // Each program has scratch memory of its own for that many.

std::vector<int32_t> count_to(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Equal for two ops that differ only in the values of their weights.
std::string signature(std::span<const ModelOps::Op> ops, size_t index, const OpParts& parts) {
  const ModelOps::Op& op = ops[index];
  std::string text = fmt::format("{} {} {} {}", op.name, op.width, op.is_in_head, parts.settings);
  for (const size_t input : op.inputs)
    text += fmt::format(" {}[{}]", to_string(ops[input].dtype), ops[input].width);
  for (const Weight* weight : parts.weights)
    text += fmt::format(" {}{}", to_string(weight->dtype), to_string(weight->shape));
  return text;
}

void check_matrix(const TensorView& view, int64_t rows, const ModelOps::Op& op) {
  if (view.shape == Shape{rows, op.width} && view.dtype == op.dtype && view.is_contiguous()) return;
  fail<InvalidArgument>("the output of {} is contiguous {} [{}, {}], not {} {}", op.name,
                        to_string(op.dtype), rows, op.width, to_string(view.dtype),
                        to_string(view.shape));
}

}  // namespace

OpRunner::OpRunner(Platform& platform, const RecordedModel& model)
    : platform_(platform),
      model_(model),
      weights_(platform, MemoryTag::kWeights, kAddresses),
      kv_cache_(platform, MemoryTag::kKvCache, kAddresses),
      rows_(platform, MemoryTag::kScratch, kAddresses) {}

void OpRunner::run(size_t op, const ModelOps::Call& call, const TensorView& output) {
  check_values(op, call, output);
  std::vector<Op> ops = model_.recorded(op);
  std::vector<TensorView> values = model_.weight_values(op, call.parameters);
  if (call.adapter) {
    add_adapter(ops[0], *call.adapter);
    values.insert(values.end(), {call.adapter->a, call.adapter->b});
  }
  const OpParts parts(ops);
  write_weights(parts, values);
  size_t block_bytes = 0;
  for (KvCache* cache : parts.caches) {
    cache->location = kv_cache_.start();
    cache->block_stride = block_bytes = platform_.kv_block_bytes(*cache);
  }
  const size_t state_bytes = round_up(parts.state_floats * int64_t{sizeof(float)}, kRowsAlignment);
  if (parts.state != nullptr) *parts.state = {kv_cache_.start(), state_bytes};
  Compiled& compiled = programs_[signature(model_.ops(), op, parts)];
  if (!compiled.executable) compiled = compile(op, std::move(ops));
  launch(compiled, call, block_bytes, state_bytes, output);
}

void OpRunner::check_values(size_t op, const ModelOps::Call& call, const TensorView& output) const {
  const std::vector<ModelOps::Op>& ops = model_.ops();
  if (op >= ops.size() || ops[op].name == op::Embed::kName)
    fail<InvalidArgument>("the op {} cannot be run", op);
  if (call.inputs.size() != ops[op].inputs.size())
    fail<InvalidArgument>("this {} takes {} inputs", ops[op].name, ops[op].inputs.size());
  if (std::ranges::any_of(call.lengths, [](int32_t length) { return length < 0; }))
    fail<InvalidArgument>("a sequence's length is negative");
  for (const int32_t length : call.lengths) {
    if (ops[op].name == op::RotaryAngles::kName) model_.check_length(length);
  }
  const int64_t rows = std::reduce(call.lengths.begin(), call.lengths.end(), int64_t{0});
  for (size_t i = 0; i < call.inputs.size(); ++i)
    check_matrix(call.inputs[i], rows, ops[ops[op].inputs[i]]);
  check_matrix(output, rows, ops[op]);
}

void OpRunner::add_adapter(Op& op, const ModelOps::Adapter& adapter) const {
  auto* linear = std::get_if<op::Linear>(&op.operation);
  if (linear == nullptr) fail<InvalidArgument>("only a Linear takes an adapter");
  const Shape& matrix = linear->matrix.shape;
  const int64_t rank = adapter.a.shape[0];
  if (adapter.a.shape != Shape{rank, matrix[1]} || adapter.b.shape != Shape{matrix[0], rank})
    fail<InvalidArgument>("an adapter does not fit its matrix of {}", to_string(matrix));
  linear->adapters = {{.a = {.dtype = model_.compute(), .shape = adapter.a.shape},
                       .b = {.dtype = model_.compute(), .shape = adapter.b.shape},
                       .scale = adapter.scale}};
  op.inputs.push_back(op.inputs[0]);
}

void OpRunner::write_weights(const OpParts& parts, std::span<const TensorView> values) {
  size_t bytes = 0;
  const auto take = [&](size_t more) {
    weights_.grow_to(bytes + more);
    return weights_.start() + std::exchange(bytes, bytes + more);
  };
  for (size_t i = 0; i < values.size(); ++i) {
    Weight& weight = *parts.weights[i];
    weight.location = take(platform_.weight_bytes(weight.dtype, weight.shape));
    platform_.write_weight(weight, Box::whole(weight.shape), values[i]);
  }
  if (parts.experts == nullptr) return;
  const std::vector<int64_t> load(parts.experts->experts);
  const std::vector<int32_t> placement = count_to(parts.experts->experts);
  parts.experts->load = take(std::span(load).size_bytes());
  parts.experts->placement = take(std::span(placement).size_bytes());
  platform_.upload(parts.experts->load, std::as_bytes(std::span(load)));
  platform_.upload(parts.experts->placement, std::as_bytes(std::span(placement)));
}

// The program gathers the inputs, runs the ops, and stores the last one's output.
OpRunner::Compiled OpRunner::compile(size_t op, std::vector<Op> ops) {
  const PlatformTraits traits = platform_.traits();
  const bool is_in_head = model_.ops()[op].is_in_head;
  Compiled compiled{.max_rows =
                        is_in_head ? traits.head_rows : std::min(traits.step_tokens, kMaxRows)};
  Recorder r(model_.compute(), compiled.max_rows, 0, 1);
  std::map<Value, Value> renamed;
  size_t offset = 0;
  for (const Value input : model_.recorded(op)[0].inputs) {
    const ValueType& type = model_.type(input);
    compiled.places.push_back(take_rows(compiled, type, offset));
    renamed[input] = r.record(op::GatherRows{compiled.places.back(), type.width, type.dtype});
  }
  Value output{};
  for (Op& next : ops) {
    for (Value& input : next.inputs) input = renamed.at(input);
    output = renamed[*next.output] = r.record(std::move(next.operation), std::move(next.inputs));
  }
  compiled.places.push_back(take_rows(compiled, model_.type(*ops.back().output), offset));
  r.record(op::StoreRows{compiled.places.back()}, {output});
  compiled.executable = platform_.compile(std::move(r).finish(), {.eager = true});
  return compiled;
}

Location OpRunner::take_rows(const Compiled& compiled, const ValueType& type, size_t& offset) {
  const Location start = rows_.start() + offset;
  offset += round_up(compiled.max_rows * type.width * size_of(type.dtype), kRowsAlignment);
  rows_.grow_to(offset);
  return start;
}

void OpRunner::launch(const Compiled& compiled, const ModelOps::Call& call, size_t block_bytes,
                      size_t state_bytes, const TensorView& output) {
  const Passes plan(call.lengths, compiled.max_rows, call.adapter ? 0 : kNoAdapter);
  kv_cache_.grow_to(plan.blocks * block_bytes + plan.states * state_bytes);
  const std::vector<int32_t> numbers = count_to(std::max(plan.blocks, compiled.max_rows));
  for (const auto& [rows, chunks] : plan.passes) {
    for (size_t i = 0; i < call.inputs.size(); ++i)
      platform_.copy_in(compiled.places[i], call.inputs[i].narrow(0, rows.begin, rows.size()));
    // No op here reads the tokens, which only give the batch its size.
    const auto each_row = std::span(numbers).first(rows.size());
    compiled.executable->launch({.tokens = each_row,
                                 .chunks = chunks,
                                 .block_table = std::span(numbers).first(plan.blocks),
                                 .source_rows = each_row});
    platform_.copy_out(output.narrow(0, rows.begin, rows.size()), compiled.places.back());
  }
  platform_.synchronize();
}

}  // namespace lockstep::engine
