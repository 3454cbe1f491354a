#include "layers/delta_net.h"

namespace lockstep::layers {

GatedDeltaNet::GatedDeltaNet(Context& context, const std::string& name, const Config& c)
    : config_(c),
      group_size_(c.value_heads / c.key_heads),
      key_heads_(context.split(c.key_heads, 1)),
      value_heads_(key_heads_.scaled(group_size_)),
      keys_(key_heads_.scaled(c.key_dim)),
      values_(value_heads_.scaled(c.value_dim)),
      rule_{.key_heads = static_cast<int>(key_heads_.own.size()),
            .group_size = static_cast<int>(group_size_),
            .key_dim = c.key_dim,
            .value_dim = c.value_dim,
            .log_rate = context.vector(name + ".A_log", c.value_heads, value_heads_.own),
            .step_bias = context.vector(name + ".dt_bias", c.value_heads, value_heads_.own)},
      norm_(context, name + ".norm", c.value_dim, {c.norm_epsilon}),
      output_(context, name + ".out_proj", values_.total, context.split(c.hidden), false) {
  declare_projections(context, name + ".in_proj_");
  declare_convolution(context, name + ".conv1d.weight");
  rule_.state = context.recurrent_state(rule_.state_floats());
}

void GatedDeltaNet::declare_projections(Context& context, const std::string& name) {
  const auto add = [&](const char* letters, const Split& outputs,
                       std::optional<Linear::Stacked> stacked = std::nullopt) {
    projections_.emplace_back(context, name + letters, config_.hidden, outputs, false, stacked);
  };
  if (config_.groups_by_head) {
    add("qkvz", key_heads_.scaled(2 * (config_.key_dim + group_size_ * config_.value_dim)));
    add("ba", value_heads_.scaled(2));
    return;
  }
  const int64_t channels = 2 * keys_.total + values_.total;
  add("qkv", keys_, Linear::Stacked{0, channels});
  add("qkv", keys_, Linear::Stacked{keys_.total, channels});
  add("qkv", values_, Linear::Stacked{2 * keys_.total, channels});
  add("z", values_);
  add("b", value_heads_);
  add("a", value_heads_);
}

void GatedDeltaNet::declare_convolution(Context& context, const std::string& name) {
  const Shape shape{2 * keys_.total + values_.total, 1, config_.taps};
  for (const Range rows :
       {keys_.own, keys_.own.shifted(keys_.total), values_.own.shifted(2 * keys_.total)}) {
    convolution_.kernels.push_back(context.rows(name, shape, rows));
  }
  convolution_.state = context.recurrent_state(convolution_.state_floats());
}

GatedDeltaNet::Projected GatedDeltaNet::project(Recorder& r, Value x) const {
  std::vector<Value> all;
  all.reserve(projections_.size());
  for (const Linear& projection : projections_) all.push_back(projection.record_share(r, x));
  if (!config_.groups_by_head) return {all[0], all[1], all[2], all[3], all[4], all[5]};

  const int64_t key = config_.key_dim;
  const int64_t value = group_size_ * config_.value_dim;
  const auto of_qkvz = [&](int64_t first, int64_t count) {
    return r.record(op::Columns{first, count, 2 * (key + value)}, {all[0]});
  };
  const auto of_ba = [&](int64_t first) {
    return r.record(op::Columns{first, group_size_, 2 * group_size_}, {all[1]});
  };
  return {
      of_qkvz(0, key), of_qkvz(key, key), of_qkvz(2 * key, value), of_qkvz(2 * key + value, value),
      of_ba(0),        of_ba(group_size_)};
}

Value GatedDeltaNet::record(Recorder& r, Value x) const {
  const auto [q, k, v, z, b, a] = project(r, x);
  const Value heads = r.record(rule_, {r.record(convolution_, {q, k, v}), b, a});
  const Value gated = r.record(op::GatedHeadNorm{norm_.op()}, {z, heads});
  return output_.record(r, r.record(op::AllGather{values_.widths}, {gated}));
}

}  // namespace lockstep::layers
