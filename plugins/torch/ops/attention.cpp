// Rotary positions, and the three kinds of attention.

#include "ops/ops.h"
#include "ops/paged_cache.h"
#include "views.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

at::Tensor split_heads(const at::Tensor& x, int64_t head_dim) {
  return x.unflatten(1, {x.size(1) / head_dim, head_dim});
}

// From [heads, rows, ...] to the op's output, which has each row's heads side by side.
at::Tensor join_heads(const Call& call, const at::Tensor& by_head) {
  const at::Tensor output = call.empty_output();
  const at::Tensor by_row = by_head.transpose(0, 1);
  output.view(by_row.sizes()).copy_(by_row);
  return output;
}

// Takes [rows, heads, dim]. Neighbours end up half a head apart, in queries and keys alike, which
// no score notices.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& angles, bool neighbours = false) {
  const at::Tensor pairs = neighbours ? x.unflatten(2, {-1, 2}).mT() : x.unflatten(2, {2, -1});
  const std::vector<at::Tensor> cos_sin = angles.unsqueeze(1).chunk(2, -1);
  const at::Tensor turned = pairs * cos_sin[0].unsqueeze(2);
  turned.select(2, 0).addcmul_(pairs.select(2, 1), cos_sin[1], -1);
  turned.select(2, 1).addcmul_(pairs.select(2, 0), cos_sin[1]);
  return turned.flatten(2);
}

std::vector<Weight> matrices_of(const op::LatentAttention& attention,
                                Weight op::LatentAttention::Head::* which) {
  std::vector<Weight> matrices;
  matrices.reserve(attention.heads.size());
  for (const op::LatentAttention::Head& head : attention.heads) matrices.push_back(head.*which);
  return matrices;
}

}  // namespace

at::Tensor evaluate(const op::RotaryAngles& angles, const Call& call) {
  const Launch& launch = call.launch;
  std::vector<float> positions(launch.batch.rows());
  for (const Chunk& chunk : launch.batch.chunks) {
    for (int32_t i = 0; i < chunk.rows; ++i)
      positions[chunk.first_row + i] = static_cast<float>(chunk.position + i);
  }
  const at::Tensor radians = at::outer(launch.accelerator.upload(positions),
                                       launch.accelerator.upload(angles.frequencies));
  return at::cat({radians.cos(), radians.sin()}, 1) * angles.scale;
}

at::Tensor evaluate(const op::RotaryKvWrite& write, const Call& call) {
  const auto heads_of = [&](size_t input, const std::optional<op::RmsNorm>& norm) {
    const at::Tensor heads = split_heads(call.input(input), write.cache.head_dim);
    return norm ? normalise(call.launch, *norm, heads) : heads;
  };
  const auto turn = [&](const at::Tensor& heads) {
    const int64_t turned = call.op.inputs.size() > 3 ? call.input_type(3).width : 0;
    if (turned == 0) return heads;
    if (turned == heads.size(2)) return rotate(heads, call.input(3));
    return at::cat({rotate(heads.slice(2, 0, turned), call.input(3)), heads.slice(2, turned)}, 2);
  };
  const at::Tensor keys = turn(heads_of(1, write.key_norm));
  PagedCache(call.launch, write.cache).write(at::cat({keys, heads_of(2, std::nullopt)}, 1));
  return call.as_output(turn(heads_of(0, write.query_norm)).flatten(1));
}

// A rank may have only some heads of its first and last group. Zeros stand in for the others.
at::Tensor evaluate(const op::PagedAttention& attention, const Call& call) {
  const KvCache& cache = attention.cache;
  const at::Tensor queries = split_heads(call.input(), cache.head_dim);
  const int64_t heads = queries.size(1);
  const int64_t missing = int64_t{cache.heads} * attention.group_size - heads;
  const auto by_group = [&](at::Tensor x) {
    if (missing > 0)
      x = at::constant_pad_nd(x, {0, 0, attention.first_head, missing - attention.first_head});
    return x.unflatten(1, {cache.heads, attention.group_size}).transpose(0, 1);
  };
  PagedCache::Scoring scoring{attention.scale, attention.soft_cap};
  if (attention.sinks)
    scoring.sinks = by_group(elements_of(call.launch.memory, *attention.sinks).view({1, heads, 1}));
  const at::Tensor results = PagedCache(call.launch, cache).attend(by_group(queries), scoring);
  if (missing == 0) return join_heads(call, results);
  const at::Tensor all = results.transpose(0, 1).flatten(1, 2);
  return call.as_output(all.narrow(1, attention.first_head, heads).flatten(1));
}

at::Tensor evaluate(const op::FullAttention& attention, const Call& call) {
  const auto by_head = [&](size_t input) {
    return split_heads(call.as_output(call.input(input)), attention.head_dim).transpose(0, 1);
  };
  const at::Tensor scores = wide_product(by_head(0), by_head(1).mT()).mul_(attention.scale);
  return join_heads(call, wide_product(call.as_output(scores.softmax(-1)), by_head(2)));
}

at::Tensor evaluate(const op::LatentAttention& attention, const Call& call) {
  using Head = op::LatentAttention::Head;
  Launch& launch = call.launch;
  const int64_t latent_dim = attention.cache.latent_dim;
  const int64_t plain_dim = attention.heads.front().to_latent.shape[1];
  const auto turn = [&](const at::Tensor& x) {
    return rotate(x, call.input(2), attention.rotates_neighbours);
  };

  const PagedCache cache(launch, attention.cache);
  const at::Tensor kv = call.input(1).unsqueeze(1);
  const at::Tensor latent = normalise(launch, attention.latent_norm, kv.slice(2, 0, latent_dim));
  cache.write(at::cat({latent, turn(kv.slice(2, latent_dim))}, 2));

  const at::Tensor q = call.input(0).unflatten(1, {std::ssize(attention.heads), -1});
  const at::Tensor plain = call.as_output(q.slice(2, 0, plain_dim)).transpose(0, 1);
  const at::Tensor absorbed =
      multiply_each(launch.memory, plain, matrices_of(attention, &Head::to_latent));
  const at::Tensor queries = at::cat({absorbed.transpose(0, 1), turn(q.slice(2, plain_dim))}, 2);

  // All heads are one group, on the cache's one head.
  const at::Tensor latents =
      cache.attend(call.as_output(queries).unsqueeze(0), {attention.scale})[0];
  return join_heads(call, multiply_each(launch.memory, call.as_output(latents).transpose(0, 1),
                                        matrices_of(attention, &Head::from_latent)));
}

}  // namespace lockstep::aten
