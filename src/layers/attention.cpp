#include "layers/attention.h"

namespace lockstep::layers {
namespace {

// Keys and values are never gathered, so the other ranks' widths don't matter.
Split kv_heads_read_by(Range heads, const Attention::Config& config) {
  if (heads.empty()) return {.total = config.kv_heads};
  const int group_size = config.heads / config.kv_heads;
  return {config.kv_heads, {heads.begin / group_size, ceil_div(heads.end, group_size)}};
}

// `first_head` counts the heads that lie before this matrix in a stack of the three.
Linear declare_projection(Context& context, const std::string& name, std::string_view letter,
                          const Attention::Config& c, const Split& outputs, int64_t first_head) {
  if (!c.stacks_qkv)
    return {context, name + "." + std::string(letter) + "_proj", c.hidden, outputs, c.qkv_bias};
  const int64_t all_heads = c.heads + 2 * c.kv_heads;
  return {context,    name + ".qkv_proj",
          c.hidden,   outputs,
          c.qkv_bias, Linear::Stacked{first_head * c.head_dim, all_heads * c.head_dim}};
}

// A norm over all heads gathers the keys, so no two ranks may compute the same.
Split key_outputs(const Context& context, const Attention::Config& c, const Split& kv_heads) {
  return c.norms_all_heads ? context.split(kv_heads.total * c.head_dim)
                           : kv_heads.scaled(c.head_dim);
}

}  // namespace

Attention::Attention(Context& context, const std::string& name, const Config& c)
    : config_(c),
      heads_(context.split(c.heads, 1)),
      kv_heads_(kv_heads_read_by(heads_.own, c)),
      query_(declare_projection(context, name, "q", c,
                                heads_.scaled((c.has_gate ? 2 : 1) * c.head_dim), 0)),
      key_(declare_projection(context, name, "k", c, key_outputs(context, c, kv_heads_), c.heads)),
      value_(declare_projection(context, name, "v", c, kv_heads_.scaled(c.head_dim),
                                c.heads + c.kv_heads)),
      output_(context, name + ".o_proj", heads_.total * c.head_dim, context.split(c.hidden),
              c.output_bias),
      write_{context.kv_cache(
          {context.compute_dtype(), static_cast<int>(kv_heads_.own.size()), c.head_dim},
          c.window)} {
  if (c.qk_norm && c.norms_all_heads) {
    whole_norms_ = {{context, name + ".q_norm", heads_.total * c.head_dim, *c.qk_norm},
                    {context, name + ".k_norm", kv_heads_.total * c.head_dim, *c.qk_norm}};
  } else if (c.qk_norm) {
    write_.query_norm = RmsNorm(context, name + ".q_norm", c.head_dim, *c.qk_norm).op();
    write_.key_norm = RmsNorm(context, name + ".k_norm", c.head_dim, *c.qk_norm).op();
  }
  const int group_size = c.heads / c.kv_heads;
  attention_ = {.cache = write_.cache,
                .first_head = static_cast<int>(heads_.own.begin % group_size),
                .group_size = group_size,
                .scale = c.scale,
                .soft_cap = c.soft_cap};
  if (c.has_sinks) attention_.sinks = context.vector(name + ".sinks", c.heads, heads_.own);
}

Value Attention::own_heads(Recorder& r, Value all, const Split& heads) const {
  const Split columns = heads.scaled(config_.head_dim);
  return r.record(op::Columns{columns.own.begin, columns.own.size(), columns.total}, {all});
}

Value Attention::record(Recorder& r, Value x, std::optional<Value> angles) const {
  const int64_t size = config_.head_dim;
  const Value projected = query_.record_share(r, x);
  Value k = key_.record_share(r, x);
  const Value v = value_.record_share(r, x);
  Value q = config_.has_gate ? r.record(op::Columns{0, size, 2 * size}, {projected}) : projected;
  if (whole_norms_) {
    q = own_heads(r, whole_norms_->query.record_in_float32(r, query_.gather(r, q)), heads_);
    k = own_heads(r, whole_norms_->key.record_in_float32(r, key_.gather(r, k)), kv_heads_);
  }
  std::vector<Value> inputs = {q, k, v};
  if (angles) inputs.push_back(*angles);
  Value heads = r.record(attention_, {r.record(write_, inputs)});
  if (config_.has_gate) {
    const Value gate = r.record(op::Columns{size, size, 2 * size}, {projected});
    heads = r.record(op::SigmoidGate{}, {gate, heads});
  }
  return output_.record(r, r.record(op::AllGather{heads_.scaled(size).widths}, {heads}));
}

}  // namespace lockstep::layers
