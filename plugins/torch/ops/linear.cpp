// Matrix products, in floats or int8, with their adapters.

#include "arithmetic.h"
#include "ops/ops.h"
#include "vendor.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

using PartOfWeight = at::Tensor (*)(const Memory&, const Weight&);

// A view if the weights lie at equal distances, as a layer's experts and heads do.
at::Tensor stack_parts(const Memory& memory, const std::vector<Weight>& weights,
                       PartOfWeight part_of) {
  const Location start = weights.front().location;
  const size_t distance = weights.size() > 1 ? weights[1].location.offset - start.offset : 0;
  bool is_regular = weights.back().location.offset >= start.offset;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Location location = weights[i].location;
    is_regular &= location.buffer == start.buffer && location.offset == start.offset + i * distance;
  }
  const at::Tensor first = part_of(memory, weights.front());
  if (weights.size() == 1) return first.unsqueeze(0);
  if (is_regular && first.numel() > 0) {
    const auto stride = static_cast<int64_t>(distance / first.element_size());
    return first.as_strided({std::ssize(weights), first.size(0), first.size(1)},
                            {stride, first.stride(0), first.stride(1)});
  }
  std::vector<at::Tensor> parts;
  parts.reserve(weights.size());
  for (const Weight& weight : weights) parts.push_back(part_of(memory, weight));
  return at::stack(parts);
}

at::Tensor multiply(const Memory& memory, const at::Tensor& x, const Weight& matrix) {
  const at::Tensor product = wide_product(x, elements_of(memory, matrix).t());
  return matrix.dtype == Dtype::kI8 ? product.mul_(scales_of(memory, matrix).t()) : product;
}

using RowsByAdapter = std::map<int32_t, at::Tensor>;

RowsByAdapter find_adapted_rows(const Launch& launch, const ValueType& type) {
  const Batch& batch = launch.batch;
  std::vector<int32_t> adapters(batch.rows(), kNoAdapter);
  for (const Chunk& chunk : batch.chunks)
    std::fill_n(adapters.begin() + chunk.first_row, chunk.rows, chunk.adapter);
  std::ranges::transform(batch.samples, adapters.begin(), &SampleRow::adapter);

  std::map<int32_t, std::vector<int64_t>> lists;
  const auto [first, count] = launch.rows_of(type);
  for (int64_t row = 0; row < count; ++row) {
    const int32_t adapter =
        adapters[type.output_rows ? batch.output_rows[first + row] : first + row];
    if (adapter != kNoAdapter) lists[adapter].push_back(row);
  }
  RowsByAdapter rows;
  for (const auto& [adapter, list] : lists) rows[adapter] = launch.accelerator.upload(list);
  return rows;
}

void add_adapters(const op::Linear& linear, const Call& call, const at::Tensor& output) {
  Launch& launch = call.launch;
  const ValueType& type = call.output_type();
  const RowsByAdapter& in_use = launch.once({type.output_rows, type.own_rows},
                                            [&] { return find_adapted_rows(launch, type); });
  for (const op::Linear::Adapter& adapter : linear.adapters) {
    const auto rows = in_use.find(adapter.id);
    if (rows == in_use.end()) continue;
    const at::Tensor x = call.input(1).index_select(0, rows->second);
    const at::Tensor narrow = multiply(launch.memory, x, adapter.a).to(x.scalar_type());
    output.index_add_(0, rows->second, multiply(launch.memory, narrow, adapter.b), adapter.scale);
  }
}

}  // namespace

at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b) {
  const bool is_stack = a.dim() == 3;
  if (a.scalar_type() == at::kBFloat16 && vendor().has_wide_products)
    return is_stack ? at::bmm(a, b, at::kFloat) : at::mm(a, b, at::kFloat);
  return is_stack ? at::bmm(a.to(at::kFloat), b.to(at::kFloat))
                  : at::mm(a.to(at::kFloat), b.to(at::kFloat));
}

at::Tensor multiply_each(const Memory& memory, const at::Tensor& x,
                         const std::vector<Weight>& matrices) {
  at::Tensor product = wide_product(x, stack_parts(memory, matrices, elements_of).mT());
  if (matrices.front().dtype != Dtype::kI8) return product;
  return product.mul_(stack_parts(memory, matrices, scales_of).mT());
}

// One scale for a whole row would let a few huge elements round the others away.
at::Tensor round_to_int8(const at::Tensor& x) {
  constexpr int64_t kRun = 64;
  const int64_t width = x.size(-1);
  const at::Tensor padded = at::constant_pad_nd(x, {0, round_up(width, kRun) - width});
  const Quantized runs(padded.to(at::kFloat).unflatten(-1, {ceil_div(width, kRun), kRun}));
  return (runs.levels * runs.scales).flatten(-2).narrow(-1, 0, width);
}

at::Tensor evaluate(const op::Quantize& /*quantize*/, const Call& call) {
  return round_to_int8(call.input());
}

at::Tensor evaluate(const op::Linear& linear, const Call& call) {
  const at::Tensor output = multiply(call.launch.memory, call.input(), linear.matrix);
  if (linear.bias) output.add_(elements_of(call.launch.memory, *linear.bias));
  if (!linear.adapters.empty()) add_adapters(linear, call, output);
  return output;
}

}  // namespace lockstep::aten
