// The ops that are one kernel over rows.

#include "kernels/rowwise.h"
#include "kernels/sampler.h"
#include "program/ops.h"

namespace lockstep::gpu {
namespace {

void add_elementwise(Lowering& l, const Op& op, Elementwise::Kind kind, float factor = 1) {
  const Dtype dtype = l.program().type(*op.output).dtype;
  if (Elementwise::rounds(kind) && dtype != Dtype::kBF16) refuse(dtype);
  const Rows rows = l.rows(*op.output);
  const Matrix b = op.inputs.size() > 1 ? l.input(op, 1) : Matrix();
  add_kernel(l, map_elements,
             {rows.range(), kind, l.input(op), b, l.output(op), factor, activation_of(op)}, rows);
}

// `norm` has the inputs.
void add_norm(Lowering& l, const Op& op, Norm norm) {
  if (norm.x.width > kWidestNorm) {
    throw InvalidArgument("the platform cuda takes a hidden_size up to " +
                          std::to_string(kWidestNorm) + ", not " + std::to_string(norm.x.width));
  }
  if (const auto* rms = std::get_if<op::RmsNorm>(&op.operation)) {
    norm.scale = l.vector(rms->scale);
    norm.epsilon = rms->epsilon;
    norm.offset = rms->offset;
  } else {
    const auto& layer = std::get<op::LayerNorm>(op.operation);
    norm.scale = l.vector(layer.scale);
    norm.bias = l.vector(layer.bias);
    norm.epsilon = layer.epsilon;
  }
  const Rows rows = l.rows(*op.output);
  norm.rows = rows.range();
  norm.out = l.output(op);
  norm.is_rounded = l.element_bytes(*op.output) == sizeof(Bf16);
  add_kernel(l, normalise, norm, rows);
}

// `value` has the rows and the dtype.
void add_move(Lowering& l, Value value, RowMove move) {
  const Rows rows = l.rows(value);
  move.batch = l.batch();
  move.rows = rows.range();
  move.element_bytes = l.element_bytes(value);
  add_kernel(l, move_rows, move, rows);
}

Matrix stored_rows(const Lowering& l, Location location, int width) {
  return {l.address<std::byte>(location), width, width};
}

}  // namespace

Activation activation_of(const Op& op) {
  const auto* experts = std::get_if<op::Experts>(&op.operation);
  if (experts != nullptr && experts->clamp)
    return {Activation::Kind::kClamped, experts->clamp->alpha, experts->clamp->limit};
  return {op.is<op::GatedGelu>() ? Activation::Kind::kGelu : Activation::Kind::kSilu};
}

ColumnView picked_by(const Lowering& l, const Op& op) {
  const auto [first, count, period] = std::get<op::Columns>(op.operation);
  const Matrix all = l.input(op);
  return {all.row<float>(0) + first, all.stride,
          static_cast<int>(l.program().type(*op.output).width), static_cast<int>(count),
          static_cast<int>(period)};
}

HeadNorm head_norm(const Lowering& l, const std::optional<op::RmsNorm>& norm) {
  return norm ? HeadNorm{l.vector(norm->scale), norm->epsilon, norm->offset} : HeadNorm();
}

size_t lower_fused(Lowering& l, std::span<const Op> ops, const op::Add& /*add*/) {
  const auto is_its_norm = [&](const Op& next) {
    return next.is<op::RmsNorm, op::LayerNorm>() && next.inputs[0] == ops[0].output;
  };
  if (ops.size() == 1 || !is_its_norm(ops[1])) {
    add_elementwise(l, ops[0], Elementwise::Kind::kAdd);
    return 1;
  }
  add_norm(l, ops[1],
           {.x = l.input(ops[0]), .addend = l.input(ops[0], 1), .sum = l.output(ops[0])});
  return 2;
}

void lower_op(Lowering& l, const Op& op, const op::Scale& scale) {
  add_elementwise(l, op, Elementwise::Kind::kScale, scale.factor);
}

void lower_op(Lowering& l, const Op& op, const op::SoftCap& soft) {
  add_elementwise(l, op, Elementwise::Kind::kSoftCap, soft.cap);
}

void lower_op(Lowering& l, const Op& op, const op::Columns& /*columns*/) {
  if (l.is_view(*op.output)) return;
  const Rows rows = l.rows(*op.output);
  add_kernel(l, copy_columns, {rows.range(), picked_by(l, op), l.output(op)}, rows);
}

void lower_op(Lowering& l, const Op& op, const op::Cast& /*cast*/) {
  add_elementwise(l, op, Elementwise::Kind::kCast);
}

void lower_op(Lowering& l, const Op& op, const op::Gelu& /*gelu*/) {
  add_elementwise(l, op, Elementwise::Kind::kGelu);
}

void lower_op(Lowering& l, const Op& op, const op::GatedSilu& /*silu*/) {
  add_elementwise(l, op, Elementwise::Kind::kGated);
}

void lower_op(Lowering& l, const Op& op, const op::GatedGelu& /*gelu*/) {
  add_elementwise(l, op, Elementwise::Kind::kGated);
}

void lower_op(Lowering& l, const Op& op, const op::SigmoidGate& /*gate*/) {
  const Rows rows = l.rows(*op.output);
  ColumnView gate = l.columns(op, 0);
  if (gate.width == 1) gate.period = 0;  // Every column then finds that one.
  const bool is_rounded = l.element_bytes(*op.output) == sizeof(Bf16);
  add_kernel(l, gate_by_sigmoid, {rows.range(), gate, l.input(op, 1), l.output(op), is_rounded},
             rows);
}

void lower_op(Lowering& l, const Op& op, const op::GatedHeadNorm& gated) {
  const Rows rows = l.rows(*op.output);
  add_kernel(l, normalise_heads,
             {.rows = rows.range(),
              .gate = l.columns(op, 0),
              .x = l.input(op, 1),
              .norm = head_norm(l, gated.norm),
              .head_dim = static_cast<int>(gated.norm.scale.shape[0]),
              .out = l.output(op)},
             rows);
}

void lower_op(Lowering& l, const Op& op, const op::RmsNorm& /*norm*/) {
  add_norm(l, op, {.x = l.input(op)});
}

void lower_op(Lowering& l, const Op& op, const op::LayerNorm& /*norm*/) {
  add_norm(l, op, {.x = l.input(op)});
}

void lower_op(Lowering& l, const Op& op, const op::Embed& embedding) {
  const Weight& table = embedding.table;
  if (table.dtype == Dtype::kI8) refuse(table.dtype);
  const Matrix out = l.output(op);
  add_kernel(l, embed,
             {.batch = l.batch(),
              .slots = l.address<TokenSlot>(embedding.slots),
              .table = {l.address<std::byte>(table.location), out.stride, out.width},
              .is_float = table.dtype == Dtype::kF32,
              .first_token = embedding.first_token,
              .tokens = table.shape[0],
              .out = out},
             l.rows(*op.output));
}

void lower_op(Lowering& l, const Op& op, const op::Concat& /*concat*/) {
  Matrix to = l.output(op);
  add_move(l, *op.output, {.from = l.input(op, 0), .to = to});
  to.data += l.input(op, 0).width * l.element_bytes(*op.output);
  add_move(l, *op.output, {.from = l.input(op, 1), .to = to});
}

void lower_op(Lowering& l, const Op& op, const op::SelectRows& /*select*/) {
  add_move(l, *op.output,
           {.kind = RowMove::Kind::kSelect, .from = l.input(op), .to = l.output(op)});
}

void lower_op(Lowering& l, const Op& op, const op::StoreRows& store) {
  const Matrix from = l.input(op);
  add_move(l, op.inputs[0], {.from = from, .to = stored_rows(l, store.destination, from.width)});
}

void lower_op(Lowering& l, const Op& op, const op::GatherRows& gather) {
  const Matrix to = l.output(op);
  add_move(
      l, *op.output,
      {.kind = RowMove::Kind::kGather, .from = stored_rows(l, gather.source, to.width), .to = to});
}

void lower_op(Lowering& l, const Op& op, const op::ReplaceRows& replace) {
  const Matrix to = l.output(op);
  add_move(l, *op.output,
           {.kind = RowMove::Kind::kReplace,
            .from = stored_rows(l, replace.source, to.width),
            .otherwise = l.input(op),
            .to = to});
}

void lower_op(Lowering& l, const Op& op, const op::Sample& sampling) {
  const Rows rows = l.rows(op.inputs[0]);
  const Matrix raw = l.input(op);
  const int blocks = sampling_blocks(l.driver(), l.program().max_rows);
  add_kernel(l, sample,
             {.batch = l.batch(),
              .rows = rows.range(),
              .raw = raw,
              .processed = l.input(op, op.inputs.size() - 1),
              .adjusted = l.workspace<float>(blocks, raw.width),
              .results = l.address<SampleResult>(sampling.results),
              .logprobs = l.address<TokenLogprob>(sampling.logprobs),
              .slots = l.address<TokenSlot>(sampling.slots),
              .tokens = op.output ? l.output(op) : Matrix()},
             rows);
}

void lower_op(Lowering& l, const Op& op, const op::KeepTokens& keep) {
  add_kernel(l, keep_tokens, {l.batch(), l.input(op), l.address<TokenSlot>(keep.slots)},
             l.rows(op.inputs[0]));
}

}  // namespace lockstep::gpu
