#include <cmath>

#include "base/error.h"
#include "models/families/family.h"

namespace lockstep::models {
namespace {

// Attention uses half of it transposed, where int8's scale for each row would not fit.
constexpr std::string_view kKvProjection = ".kv_b_proj.weight";

// What transformers assumes where a config is silent.
struct DeepseekDefaults {
  int max_positions;
  int dense_layers;
  int shared_experts;
  double route_scale;
};

layers::LatentAttention::Config read_latent_attention(const Config& config) {
  layers::LatentAttention::Config a{.hidden = config.size("hidden_size"),
                                    .heads = config.size("num_attention_heads")};
  const int limit = Config::kMaxSize / a.heads;
  // Null means no compression, but absent means the default.
  if (!config.is_set_to_null("q_lora_rank")) a.query_rank = config.size("q_lora_rank", 1536);
  a.latent_dim = config.size("kv_lora_rank", 512, limit);
  a.plain_dim = config.size("qk_nope_head_dim", 128, limit);
  a.rotary_dim = config.size("qk_rope_head_dim", 64, limit);
  a.value_dim = config.size("v_head_dim", 128, limit);
  a.has_bias = config.flag("attention_bias", false);
  if (config.size("num_key_value_heads", a.heads) != a.heads) {
    fail<InvalidArgument>("latent attention needs num_key_value_heads to be num_attention_heads");
  }
  return a;
}

// A config's own code reads these, and transformers ignores them.
void require_text(const Config& config, std::string_view key, const std::string& expected) {
  if (const std::string value = config.text(key, expected); value != expected)
    fail<InvalidArgument>("{} is {}, but this architecture has {}", key, value, expected);
}

DecoderConfig read_deepseek(const Config& config, const DeepseekDefaults& defaults,
                            bool rotates_neighbours) {
  DecoderConfig deepseek = read_decoder(config, {defaults.max_positions});
  layers::LatentAttention::Config attention = read_latent_attention(config);
  const Rope rope = read_rope(config, attention.rotary_dim, deepseek.max_positions);
  attention.rotates_neighbours = rotates_neighbours;
  attention.scale = static_cast<float>(rope.all_dim_scale * rope.all_dim_scale /
                                       std::sqrt(attention.plain_dim + attention.rotary_dim));
  deepseek.attention = attention;
  deepseek.rope = rope;

  if (config.size("moe_layer_freq", 1) != 1)
    fail<InvalidArgument>("moe_layer_freq is not supported, unless it is 1");
  auto& experts = deepseek.experts =
      read_experts(config, config.size("n_routed_experts"), config.size("moe_intermediate_size"));
  read_shared_experts(config, experts, defaults.shared_experts);
  experts.route.scale =
      static_cast<float>(config.positive("routed_scaling_factor", defaults.route_scale));
  deepseek.has_experts = [dense = config.count("first_k_dense_replace", defaults.dense_layers)](
                             int layer) { return layer >= dense; };
  return deepseek;
}

// Latent attention, and shared experts beside those that a softmax chooses.
ModelSpec read_deepseek_v2(const Config& config) {
  DecoderConfig v2 = read_deepseek(config, {2048, 0, 2, 1.0}, true);
  v2.mlp.has_bias = config.flag("mlp_bias", false);
  if (v2.experts.shared) v2.experts.shared->has_bias = v2.mlp.has_bias;
  require_text(config, "scoring_func", "softmax");
  if (config.flag("norm_topk_prob", false)) {
    fail<InvalidArgument>("norm_topk_prob is not supported in V2, where transformers ignores it");
  }
  if (const std::string method = config.text("topk_method", "greedy");
      method == "group_limited_greedy") {
    read_expert_groups(config, v2.experts);
  } else if (method != "greedy") {
    fail<InvalidArgument>(
        "the topk_method {} is not supported; greedy and group_limited_greedy are", method);
  }
  return make_spec(v2);
}

// V2 with biased sigmoid routing and a multi-token-prediction layer.
ModelSpec read_deepseek_v3(const Config& config) {
  DecoderConfig v3 = read_deepseek(config, {4096, 3, 1, 2.5}, config.flag("rope_interleave", true));
  require_text(config, "scoring_func", "sigmoid");
  require_text(config, "topk_method", "noaux_tc");
  read_biased_routing(config, v3.experts);
  v3.prediction_layers = read_prediction_layers(config);
  return make_spec(v3);
}

}  // namespace

Family deepseek_v2_family() {
  return {.architecture = "DeepseekV2ForCausalLM",
          .model_type = "deepseek_v2",
          .read = read_deepseek_v2,
          .names = {.never_int8 = {kKvProjection}}};
}

Family deepseek_v3_family() {
  return {.architecture = "DeepseekV3ForCausalLM",
          .model_type = "deepseek_v3",
          .read = read_deepseek_v3,
          .names = {.never_int8 = {kKvProjection}, .always_float32 = {".e_score_correction_bias"}},
          .other_model_type = "kimi_k2"};
}

}  // namespace lockstep::models
