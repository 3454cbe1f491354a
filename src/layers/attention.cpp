#include "layers/attention.h"

namespace lockstep::layers {
namespace {

// Keys and values are never gathered, so the other ranks' widths don't matter.
Split kv_heads_read_by(Range heads, const Attention::Config& config) {
  if (heads.empty()) return {.total = config.kv_heads};
  const int group_size = config.heads / config.kv_heads;
  return {config.kv_heads, {heads.begin / group_size, ceil_div(heads.end, group_size)}};
}

}  // namespace

Attention::Attention(Context& context, const std::string& name, const Config& config)
    : heads_(context.split(config.heads, 1)),
      kv_heads_(kv_heads_read_by(heads_.own, config)),
      query_(context, name + ".q_proj", config.hidden, heads_.scaled(config.head_dim),
             config.qkv_bias),
      key_(context, name + ".k_proj", config.hidden, kv_heads_.scaled(config.head_dim),
           config.qkv_bias),
      value_(context, name + ".v_proj", config.hidden, kv_heads_.scaled(config.head_dim),
             config.qkv_bias),
      output_(context, name + ".o_proj", heads_.total * config.head_dim,
              context.split(config.hidden), config.output_bias),
      write_{context.kv_cache(static_cast<int>(kv_heads_.own.size()), config.head_dim)} {
  if (const auto epsilon = config.qk_norm_epsilon) {
    write_.query_norm = RmsNorm(context, name + ".q_norm", config.head_dim, *epsilon).op();
    write_.key_norm = RmsNorm(context, name + ".k_norm", config.head_dim, *epsilon).op();
  }
  const int group_size = config.heads / config.kv_heads;
  attention_ = {.cache = write_.cache,
                .first_head = static_cast<int>(heads_.own.begin % group_size),
                .group_size = group_size,
                .scale = config.scale};
}

Value Attention::record(Recorder& r, Value x, Value angles) const {
  const Value q = query_.record_share(r, x);
  const Value k = key_.record_share(r, x);
  const Value v = value_.record_share(r, x);
  const Value heads = r.record(attention_, {r.record(write_, {q, k, v, angles})});
  return output_.record(r, query_.gather(r, heads));
}

}  // namespace lockstep::layers
