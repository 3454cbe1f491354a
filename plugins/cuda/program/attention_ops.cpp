// The three kinds of attention, which all end in one kernel.

#include <algorithm>

#include "kernels/rotary.h"
#include "program/ops.h"

namespace lockstep::gpu {
namespace {

// When it is used up, further sequences are not split; by then there are enough to fill the card.
constexpr size_t kPartialsBytes = 128 << 20;
constexpr size_t kPartialsPerRow = 64;

// Gives the kernel its work and its workspace.
void add_attention(Lowering& l, Attention attention) {
  const AttentionShape shape = shape_of(l.driver(), attention);
  const size_t max_rows = l.program().max_rows;
  const size_t partials =
      attention.is_causal ? lesser(kPartialsBytes / shape.partial_bytes, max_rows * kPartialsPerRow)
                          : 0;
  const AttentionGeometry geometry{
      attention.queries_per_row(), shape.bundle_queries, attention.cache.shape.heads, shape.blocks,
      static_cast<int>(partials),  attention.is_causal,  attention.cache.window};
  std::vector<AttentionGeometry>& known = l.result().needs.attentions;
  const size_t index = std::ranges::find(known, geometry) - known.begin();
  if (index == known.size()) known.push_back(geometry);

  attention.batch = l.batch();
  attention.work = attention_work(l.batch(), index);
  attention.totals = l.workspace<float>(shape.totals_bytes / sizeof(float));
  attention.partials = l.workspace<float>(partials * shape.partial_bytes / sizeof(float));
  l.add([=, &driver = l.driver()](const Extent& extent) {
    attend(driver, attention, extent.inputs);
  });
}

// For heads that lie side by side, with no padding.
Attention plain_attention(const KvView& cache, const Matrix& queries, const Matrix& out,
                          float scale) {
  const int head_dim = cache.shape.head_dim;
  return {.cache = cache,
          .queries = queries,
          .out = out,
          .query_stride = head_dim,
          .out_stride = head_dim,
          .heads = queries.width / head_dim,
          .scale = scale};
}

void add_kv_write(Lowering& l, const Op& op, KvWrite write) {
  check_head_size(write.cache.shape);
  write.batch = l.batch();
  write.queries = l.columns(op, 0);
  write.keys = l.columns(op, 1);
  write.values = l.columns(op, 2);
  l.add(
      [=, &driver = l.driver()](const Extent& extent) { write_kv(driver, write, extent.inputs); });
}

// Multiplies the start of each head's part of `x` into the start of its part of `out`.
void add_headwise(Lowering& l, const op::LatentAttention& attention,
                  Weight op::LatentAttention::Head::* member, const Matrix& x, const Matrix& out) {
  const auto heads = static_cast<int>(attention.heads.size());
  std::vector<Factor> factors;
  for (int head = 0; head < heads; ++head) {
    const Weight& weight = attention.heads[head].*member;
    std::byte* start = out.data + sizeof(Bf16) * head * (out.width / heads);
    factors.push_back({.matrix = l.matrix(weight),
                       .out = {start, out.stride, static_cast<int>(weight.shape[0])},
                       .depth = static_cast<int>(weight.shape[1]),
                       .first_input = head * (x.width / heads),
                       .lead_rows = weight.lead_rows});
  }
  const Product product{.x = x,
                        .epilogue = Epilogue::kBfloat16,
                        .table = l.table(factors),
                        .factor_count = heads,
                        .table_width = factors[0].out.width,
                        .rows = &l.batch()->inputs.all,
                        .coding = (attention.heads[0].*member).coding};
  l.add([=, &driver = l.driver()](const Extent& extent) {
    const int tile = guess_tile(driver, product, extent.inputs);
    multiply(driver, product, tile, ceil_div(extent.inputs, kTiles[tile].rows));
  });
}

}  // namespace

void lower_op(Lowering& l, const Op& op, const op::RotaryAngles& angles) {
  const Angles argument{l.batch(), l.table(angles.frequencies), angles.scale, l.output(op)};
  l.add([=, &driver = l.driver()](const Extent& extent) {
    compute_angles(driver, argument, extent.inputs);
  });
}

void lower_op(Lowering& l, const Op& op, const op::RotaryKvWrite& write) {
  add_kv_write(l, op,
               {.cache = l.view(write.cache),
                .angles = op.inputs.size() > 3 ? l.input(op, 3) : Matrix(),
                .query_norm = head_norm(l, write.query_norm),
                .key_norm = head_norm(l, write.key_norm),
                .out = l.output(op)});
}

void lower_op(Lowering& l, const Op& op, const op::PagedAttention& attention) {
  Attention paged =
      plain_attention(l.view(attention.cache), l.input(op), l.output(op), attention.scale);
  paged.first_head = attention.first_head;
  paged.group_size = attention.group_size;
  paged.soft_cap = attention.soft_cap;
  paged.sinks = l.vector(attention.sinks);
  if (paged.heads > 0) add_attention(l, paged);
}

// Keys and values go through a cache of its own.
void lower_op(Lowering& l, const Op& op, const op::FullAttention& attention) {
  const Matrix out = l.output(op);
  if (out.width == 0) return;
  const KvShape shape{Dtype::kBF16, out.width / attention.head_dim, attention.head_dim};
  const size_t block_bytes = KvView::block_bytes(shape);
  const int max_rows = l.program().max_rows;
  const KvView cache{l.workspace<std::byte>(ceil_div(max_rows, kBlockTokens) * block_bytes),
                     block_bytes, shape};
  const Matrix queries = l.workspace<Bf16>(max_rows, out.width);
  add_kv_write(l, op, {.cache = cache, .is_paged = false, .out = queries});
  Attention full = plain_attention(cache, queries, out, attention.scale);
  full.is_causal = false;
  add_attention(l, full);
}

// The queries' plain parts go to the latent's space, all heads attend as one group, and the results
// come back.
void lower_op(Lowering& l, const Op& op, const op::LatentAttention& attention) {
  using Head = op::LatentAttention::Head;
  const Matrix out = l.output(op);
  if (attention.heads.empty()) return;
  const KvView cache = l.view(attention.cache);
  const auto heads = static_cast<int>(attention.heads.size());
  const auto plain_dim = static_cast<int>(attention.heads[0].to_latent.shape[1]);
  const auto padded_heads = [&](int dim) {
    return l.workspace<Bf16>(l.program().max_rows, int64_t{heads} * padded(dim));
  };
  const LatentWrite write{.batch = l.batch(),
                          .cache = cache,
                          .queries = l.input(op, 0),
                          .keys = l.input(op, 1),
                          .angles = l.input(op, 2),
                          .latent_norm = head_norm(l, attention.latent_norm),
                          .heads = heads,
                          .plain_dim = plain_dim,
                          .rotates_neighbours = attention.rotates_neighbours,
                          .plain = padded_heads(plain_dim),
                          .absorbed = padded_heads(cache.shape.head_dim)};
  const Matrix latents = padded_heads(cache.shape.latent_dim);

  l.add([=, &driver = l.driver()](const Extent& extent) {
    write_latent(driver, write, extent.inputs);
  });
  add_headwise(l, attention, &Head::to_latent, write.plain, write.absorbed);
  add_attention(l, {.cache = cache,
                    .queries = write.absorbed,
                    .out = latents,
                    .query_stride = cache.stride(),
                    .out_stride = padded(cache.shape.latent_dim),
                    .heads = heads,
                    .group_size = heads,
                    .scale = attention.scale});
  add_headwise(l, attention, &Head::from_latent, latents, out);
}

}  // namespace lockstep::gpu
