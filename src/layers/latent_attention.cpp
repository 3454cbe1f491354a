#include "layers/latent_attention.h"

namespace lockstep::layers {
namespace {

// transformers builds the norms of the latents with this, whatever the config's rms_norm_eps.
constexpr RmsNorm::Config kLatentNorm{.epsilon = 1e-6F};

// kv_b_proj has each head's keys and then its values. Both halves are weights like any other, so an
// update has nothing derived to rebuild.
std::vector<op::LatentAttention::Head> declare_heads(Context& context, const std::string& name,
                                                     Range own, const LatentAttention::Config& c) {
  using Layout = weights::WeightTable::Layout;
  const int64_t head_rows = c.plain_dim + c.value_dim;
  const auto rows = [&](Range range, Layout layout) {
    return context.matrix(name, c.heads * head_rows, c.latent_dim, range, layout);
  };
  if (own.empty()) rows({}, Layout::kAsStored);
  std::vector<op::LatentAttention::Head> heads;
  for (int64_t head = own.begin; head < own.end; ++head) {
    const int64_t first = head * head_rows;
    heads.push_back({rows({first, first + c.plain_dim}, Layout::kTransposed),
                     rows({first + c.plain_dim, first + head_rows}, Layout::kAsStored)});
  }
  return heads;
}

}  // namespace

LatentAttention::LatentAttention(Context& context, const std::string& name, const Config& c)
    : heads_(context.split(c.heads, 1)),
      values_(heads_.scaled(c.value_dim)),
      query_(context, name + (c.query_rank ? ".q_b_proj" : ".q_proj"),
             c.query_rank.value_or(c.hidden), heads_.scaled(c.plain_dim + c.rotary_dim), false),
      latent_(context, name + ".kv_a_proj_with_mqa", c.hidden,
              context.split(c.latent_dim + c.rotary_dim), c.has_bias),
      output_(context, name + ".o_proj", values_.total, context.split(c.hidden), c.has_bias),
      attention_{context.kv_cache({context.compute_dtype(), heads_.own.empty() ? 0 : 1,
                                   c.latent_dim + c.rotary_dim, c.latent_dim}),
                 RmsNorm(context, name + ".kv_a_layernorm", c.latent_dim, kLatentNorm).op(),
                 declare_heads(context, name + ".kv_b_proj.weight", heads_.own, c),
                 c.rotates_neighbours, c.scale} {
  if (!c.query_rank) return;
  query_compression_ = {
      {context, name + ".q_a_proj", c.hidden, context.split(*c.query_rank), c.has_bias},
      {context, name + ".q_a_layernorm", *c.query_rank, kLatentNorm}};
}

Value LatentAttention::record(Recorder& r, Value x, Value angles) const {
  const auto& compression = query_compression_;
  const Value query_input =
      compression ? compression->norm.record(r, compression->down.record(r, x)) : x;
  const Value q = query_.record_share(r, query_input);
  const Value heads = r.record(attention_, {q, latent_.record(r, x), angles});
  return output_.record(r, r.record(op::AllGather{values_.widths}, {heads}));
}

}  // namespace lockstep::layers
