#include "engine/align/op_parts.h"

#include "base/error.h"

namespace lockstep::engine {
namespace {

// Each op is taken apart by a structured binding, so that a new member does not compile until it is
// listed here. Its backward pass in python/lockstep/_align/formulas.py then needs it too.
struct Lister {
  OpParts& parts;

  void set(const std::string& name, auto value) const {
    parts.settings[name] = static_cast<double>(value);
  }

  void add(std::optional<Weight>& weight) const {
    if (weight) parts.weights.push_back(&*weight);
  }

  void add(KvCache& cache) const {
    parts.caches.push_back(&cache);
    set("kv_heads", cache.heads);
    set("head_dim", cache.head_dim);
    set("latent_dim", cache.latent_dim);
    set("window", cache.window);
    set("is_fp8", cache.is_fp8);
  }

  void add(const std::string& prefix, op::RmsNorm& norm) const {
    auto& [scale, epsilon, keeps_float32, offset] = norm;
    parts.weights.push_back(&scale);
    set(prefix + "epsilon", epsilon);
    set(prefix + "offset", offset);
    set(prefix + "keeps_float32", keeps_float32);
  }

  void operator()(op::Add& /*add*/) const {}
  void operator()(op::GatedSilu& /*activation*/) const {}
  void operator()(op::GatedGelu& /*activation*/) const {}
  void operator()(op::SigmoidGate& /*gate*/) const {}
  void operator()(op::Cast& /*cast*/) const {}
  void operator()(op::RmsNorm& norm) const { add("", norm); }

  void operator()(op::GatedHeadNorm& gated) const {
    auto& [norm] = gated;
    add("", norm);
  }

  void operator()(op::SoftCap& soft) const {
    auto& [cap] = soft;
    set("cap", cap);
  }

  void operator()(op::Columns& columns) const {
    auto& [first, count, period] = columns;
    set("first", first);
    set("count", count);
    set("period", period);
  }

  void operator()(op::CausalConvolution& convolution) const {
    auto& [kernels, state] = convolution;
    for (Weight& kernel : kernels) parts.weights.push_back(&kernel);
    parts.state = &state;
    parts.state_floats = convolution.state_floats();
  }

  void operator()(op::DeltaRule& rule) const {
    auto& [key_heads, group_size, key_dim, value_dim, log_rate, step_bias, state] = rule;
    parts.weights.insert(parts.weights.end(), {&log_rate, &step_bias});
    parts.state = &state;
    parts.state_floats = rule.state_floats();
    set("key_heads", key_heads);
    set("key_dim", key_dim);
    set("epsilon", op::DeltaRule::kEpsilon);
  }

  void operator()(op::Embed& embed) const {
    auto& [table, first_token, slots] = embed;
    parts.weights.push_back(&table);
  }

  void operator()(op::Scale& scale) const {
    auto& [factor] = scale;
    set("factor", factor);
  }

  void operator()(op::Linear& linear) const {
    auto& [matrix, bias, adapters] = linear;
    parts.weights.push_back(&matrix);
    add(bias);
    for (auto& [id, a, b, scale] : adapters) {
      parts.weights.insert(parts.weights.end(), {&a, &b});
      set("adapter_scale", scale);
    }
  }

  void operator()(op::RotaryAngles& angles) const {
    auto& [frequencies, scale] = angles;
    for (size_t i = 0; i < frequencies.size(); ++i) set(std::to_string(i), frequencies[i]);
    set("scale", scale);
  }

  void operator()(op::RotaryKvWrite& write) const {
    auto& [cache, query_norm, key_norm] = write;
    add(cache);
    if (query_norm) add("query_", *query_norm);
    if (key_norm) add("key_", *key_norm);
  }

  void operator()(op::PagedAttention& attention) const {
    auto& [cache, first_head, group_size, scale, soft_cap, sinks] = attention;
    add(cache);
    add(sinks);
    set("soft_cap", soft_cap);
    set("has_sinks", sinks.has_value());
    set("scale", scale);
  }

  void operator()(op::LatentAttention& attention) const {
    auto& [cache, latent_norm, heads, rotates_neighbours, scale] = attention;
    add(cache);
    add("", latent_norm);
    for (auto& [to_latent, from_latent] : heads)
      parts.weights.insert(parts.weights.end(), {&to_latent, &from_latent});
    set("heads", heads.size());
    set("rotates_neighbours", rotates_neighbours);
    set("scale", scale);
  }

  void operator()(op::Route& route) const {
    auto& [score, top_k, bias, groups, kept_groups, group_top, normalises, scale] = route;
    add(bias);
    set("is_sigmoid", score == op::Route::Score::kSigmoid);
    set("top_k", top_k);
    set("groups", groups);
    set("kept_groups", kept_groups);
    set("group_top", group_top);
    set("normalises", normalises);
    set("scale", scale);
  }

  void operator()(op::Experts& experts) const {
    auto& [count, slots, slot_counts, inner_widths, outer_widths, rank, placement, load, clamp] =
        experts;
    for (auto& [gate, up, down, gate_bias, up_bias, down_bias] : slots) {
      parts.weights.insert(parts.weights.end(), {&gate, &up, &down});
      for (std::optional<Weight>* bias : {&gate_bias, &up_bias, &down_bias}) add(*bias);
    }
    if (clamp) {
      set("alpha", clamp->alpha);
      set("limit", clamp->limit);
    }
    parts.experts = &experts;
  }

  template <typename Other>
  void operator()(Other& /*other*/) const {
    fail<InvalidArgument>("this model has the op {}, which a trainer cannot run", Other::kName);
  }
};

}  // namespace

OpParts::OpParts(std::vector<Op>& ops) {
  for (Op& op : ops) std::visit(Lister{*this}, op.operation);
}

}  // namespace lockstep::engine
