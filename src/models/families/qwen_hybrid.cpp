#include "models/families/family.h"

namespace lockstep::models {
namespace {

layers::GatedDeltaNet::Config read_delta_net(const Config& config, const DecoderConfig& qwen) {
  constexpr int kMostTaps = 16;
  layers::GatedDeltaNet::Config net{.hidden = qwen.hidden,
                                    .key_heads = config.size("linear_num_key_heads", 16),
                                    .value_heads = config.size("linear_num_value_heads", 32),
                                    .taps = config.size("linear_conv_kernel_dim", 4, kMostTaps),
                                    .norm_epsilon = qwen.norm.epsilon};
  if (net.value_heads % net.key_heads != 0) {
    fail<InvalidArgument>("linear_num_value_heads ({}) is no multiple of linear_num_key_heads ({})",
                          net.value_heads, net.key_heads);
  }
  net.key_dim = config.size("linear_key_head_dim", 128, Config::kMaxSize / net.value_heads);
  net.value_dim = config.size("linear_value_head_dim", 128, Config::kMaxSize / net.value_heads);
  return net;
}

// Qwen3 with a gate on its attention, norms whose scales are centred on 0, and a gated delta net in
// place of attention in three layers of four.
LlamaConfig read_hybrid(const Config& config, int kv_heads, std::optional<int> mlp_width = {}) {
  LlamaConfig qwen(config, {.max_positions = 32768,
                            .head_dim = 256,
                            .kv_heads = kv_heads,
                            .rope = {.share = 0.25},
                            .mlp_width = mlp_width});
  qwen.norm.offset = 1;
  qwen.read_attention_bias(config);
  qwen.heads().qk_norm = qwen.norm;
  qwen.heads().has_gate = true;
  if (!config.unrecorded().flag("attn_output_gate", true))
    fail<InvalidArgument>(
        "attn_output_gate is false, which transformers ignores and vLLM does not");
  if (const std::string gate = config.unrecorded().text("output_gate_type", "silu");
      gate != "silu" && gate != "swish")
    fail<InvalidArgument>("output_gate_type is {}, which transformers ignores and vLLM does not",
                          gate);
  const int interval = config.unrecorded().size("full_attention_interval", 4);
  read_layer_types(config, qwen, LayerType::kLinear,
                   [&](int layer) { return (layer + 1) % interval != 0; });
  qwen.delta_net = read_delta_net(config, qwen);
  return qwen;
}

layers::MixtureOfExperts::Config read_hybrid_experts(const Config& config) {
  auto experts =
      read_experts(config, config.size("num_experts"), config.size("moe_intermediate_size"));
  experts.shared = {.hidden = experts.hidden,
                    .width = config.size("shared_expert_intermediate_size", 512),
                    .name = "shared_expert"};
  experts.gates_shared = true;
  return experts;
}

ModelSpec read_qwen3_next(const Config& config) {
  LlamaConfig qwen = read_hybrid(config, 2);
  qwen.delta_net.groups_by_head = true;
  qwen.experts = read_hybrid_experts(config);
  qwen.experts.route.normalises = config.flag("norm_topk_prob", true);
  qwen.has_experts = read_sparse_layers(config);
  return make_spec(qwen);
}

ModelSpec read_qwen3_5(const Config& config) { return make_spec(read_hybrid(config, 4)); }

ModelSpec read_qwen3_5_moe(const Config& config) {
  LlamaConfig qwen = read_hybrid(config, 2, /*mlp_width=*/1);  // It has no dense layer.
  qwen.experts = read_hybrid_experts(config);
  qwen.experts.route.normalises = true;
  if (!config.unrecorded().flag("norm_topk_prob", true))
    fail<InvalidArgument>(
        "norm_topk_prob is false, which transformers ignores in this architecture");
  qwen.has_experts = [](int) { return true; };
  return make_spec(qwen);
}

}  // namespace

Family qwen3_next_family() {
  // These matrices have an output or two for each head, on which all of its state depends.
  return {.architecture = "Qwen3NextForCausalLM",
          .model_type = "qwen3_next",
          .read = read_qwen3_next,
          .names = {.never_quantized = {".in_proj_ba.weight", ".in_proj_a.weight",
                                        ".in_proj_b.weight", ".shared_expert_gate.weight"}}};
}

Family qwen3_5_text_family() {
  return {.architecture = "Qwen3_5ForCausalLM", .model_type = "qwen3_5_text", .read = read_qwen3_5};
}

Family qwen3_5_family() {
  return qwen3_5_text_family().inside("Qwen3_5ForConditionalGeneration", "qwen3_5");
}

Family qwen3_5_moe_text_family() {
  return {.architecture = "Qwen3_5MoeForCausalLM",
          .model_type = "qwen3_5_moe_text",
          .read = read_qwen3_5_moe};
}

Family qwen3_5_moe_family() {
  return qwen3_5_moe_text_family().inside("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe");
}

}  // namespace lockstep::models
