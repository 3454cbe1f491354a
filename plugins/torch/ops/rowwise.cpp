// The ops that make each row of their output from one row of something else.

#include <algorithm>

#include "ops/ops.h"
#include "views.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

at::Tensor stored_rows(const Call& call, Location source, const std::vector<int64_t>& rows) {
  const ValueType& type = call.output_type();
  const at::Tensor all = call.launch.memory.items(source, to_scalar_type(type.dtype), {type.width});
  return all.index_select(0, call.launch.accelerator.upload(rows));
}

}  // namespace

at::Tensor evaluate(const op::Embed& embed, const Call& call) {
  const Launch& launch = call.launch;
  std::vector<int64_t> places;
  std::vector<int64_t> entries;
  for (int64_t row = 0; row < std::ssize(launch.batch.tokens); ++row) {
    const int64_t entry = launch.batch.tokens[row] - embed.first_token;
    if (entry < 0 || entry >= embed.table.shape[0]) continue;
    places.push_back(row);
    entries.push_back(entry);
  }
  const at::Tensor index = launch.accelerator.upload(entries);
  at::Tensor found = elements_of(launch.memory, embed.table).index_select(0, index).to(at::kFloat);
  if (embed.table.dtype == Dtype::kI8)
    found = found * scales_of(launch.memory, embed.table).index_select(0, index);
  if (places.size() == launch.batch.tokens.size()) return found;
  return call.empty_output().fill_(-0.0).index_copy_(0, launch.accelerator.upload(places), found);
}

at::Tensor evaluate(const op::Add& /*add*/, const Call& call) {
  return call.input(0) + call.input(1);
}

at::Tensor evaluate(const op::Scale& scale, const Call& call) {
  return call.input() * scale.factor;
}

at::Tensor soft_cap(const at::Tensor& x, float cap) { return (x / cap).tanh_().mul_(cap); }

at::Tensor evaluate(const op::SoftCap& soft, const Call& call) {
  return soft_cap(call.input(), soft.cap);
}

at::Tensor evaluate(const op::Columns& columns, const Call& call) {
  const at::Tensor runs = call.input().unflatten(1, {-1, columns.period});
  return runs.narrow(2, columns.first, columns.count).flatten(1).contiguous();
}

at::Tensor evaluate(const op::Concat& /*concat*/, const Call& call) {
  return at::cat({call.input(0), call.input(1)}, 1);
}

at::Tensor evaluate(const op::Cast& /*cast*/, const Call& call) {
  return call.as_output(call.input());
}

at::Tensor normalise(const Launch& launch, const op::RmsNorm& norm, const at::Tensor& x) {
  const at::Tensor scale = elements_of(launch.memory, norm.scale);
  return at::rms_norm(x, {x.size(-1)}, norm.offset == 0 ? scale : scale + norm.offset,
                      norm.epsilon);
}

at::Tensor evaluate(const op::RmsNorm& norm, const Call& call) {
  return call.as_output(normalise(call.launch, norm, call.input()));
}

at::Tensor evaluate(const op::LayerNorm& norm, const Call& call) {
  const at::Tensor scale = elements_of(call.launch.memory, norm.scale);
  const at::Tensor bias = elements_of(call.launch.memory, norm.bias);
  return call.as_output(at::layer_norm(call.input(), scale.sizes(), scale, bias, norm.epsilon));
}

at::Tensor evaluate(const op::Gelu& /*gelu*/, const Call& call) {
  return call.as_output(at::gelu(call.input(), "tanh"));
}

at::Tensor evaluate(const op::GatedSilu& /*silu*/, const Call& call) {
  at::Tensor output = call.empty_output();
  return at::mul_out(output, at::silu(call.input(0)), call.input(1));
}

at::Tensor evaluate(const op::GatedGelu& /*gelu*/, const Call& call) {
  return call.as_output(at::gelu(call.input(0), "tanh").mul_(call.input(1)));
}

at::Tensor evaluate(const op::SigmoidGate& /*gate*/, const Call& call) {
  return call.as_output(call.input(0).sigmoid() * call.input(1));
}

at::Tensor evaluate(const op::GatedHeadNorm& gated, const Call& call) {
  const at::Tensor heads = call.input(1).unflatten(1, {-1, gated.norm.scale.shape[0]});
  return call.as_output(at::silu(call.input(0)) *
                        normalise(call.launch, gated.norm, heads).flatten(1));
}

at::Tensor evaluate(const op::SelectRows& /*select*/, const Call& call) {
  return call.input().index_select(0, call.launch.upload_indices(call.launch.batch.output_rows));
}

at::Tensor evaluate(const op::StoreRows& store, const Call& call) {
  const at::Tensor& x = call.input();
  call.launch.memory.tensor(store.destination, x.scalar_type(), x.sizes()).copy_(x);
  return {};
}

at::Tensor evaluate(const op::GatherRows& gather, const Call& call) {
  const Batch& batch = call.launch.batch;
  std::vector<int64_t> rows(batch.source_rows.begin(), batch.source_rows.end());
  for (const SampleRow& sample : batch.samples) rows.push_back(sample.source_row);
  return stored_rows(call, gather.source, rows);
}

at::Tensor evaluate(const op::ReplaceRows& replace, const Call& call) {
  const std::span<const int32_t> sources = call.launch.batch.source_rows;
  std::vector<int64_t> places;
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(sources); ++row) {
    if (sources[row] == kNoRow) continue;
    places.push_back(row);
    rows.push_back(sources[row]);
  }
  if (places.empty()) return call.input();
  return call.input().index_copy(0, call.launch.accelerator.upload(places),
                                 stored_rows(call, replace.source, rows));
}

}  // namespace lockstep::aten
