

#include "models/common/decoder_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace lockstep::models {
namespace {

layers::Attention::Config read_attention(const Config& config, const Defaults& defaults) {
  layers::Attention::Config a{.hidden = config.size("hidden_size"),
                              .heads = config.size("num_attention_heads", defaults.heads)};
  // To transformers, null means one for each head, whatever the family's default.
  const bool is_null = config.is_set_to_null("num_key_value_heads");
  a.kv_heads =
      config.size("num_key_value_heads", is_null ? a.heads : defaults.kv_heads.value_or(a.heads));
  a.head_dim = config.size("head_dim", defaults.head_dim.value_or(a.hidden / a.heads),
                           Config::kMaxSize / a.heads);
  if (a.heads % a.kv_heads != 0) {
    fail<InvalidArgument>("num_attention_heads ({}) is no multiple of num_key_value_heads ({})",
                          a.heads, a.kv_heads);
  }
  a.scale = static_cast<float>(1 / std::sqrt(a.head_dim));
  return a;
}

void check_activation(const Config& config, bool is_gelu) {
  const std::string expected = is_gelu ? "gelu_pytorch_tanh" : "silu";
  const std::string name = config.text(is_gelu ? "hidden_activation" : "hidden_act", expected);
  if (name != expected && name != (is_gelu ? "gelu_new" : "swish"))
    fail<InvalidArgument>("the activation {} is not supported; {} is", name, expected);
}

std::string name_of(LayerType type) {
  if (type == LayerType::kFull) return "full_attention";
  return type == LayerType::kSliding ? "sliding_attention" : "linear_attention";
}

// Layers that are all full are no setting, so that a model's settings don't depend on how its
// config says so.
void set_layer_types(const Config& config, DecoderConfig& decoder, std::vector<LayerType> types) {
  if (std::ranges::count(types, LayerType::kFull) == std::ssize(types)) return;
  Json::Array names;
  for (const LayerType type : types) names.emplace_back(name_of(type));
  config.record("layer_types", names);
  decoder.layer_types = std::move(types);
}

std::vector<LayerType> find_layer_types(const Config& config, int layers, LayerType other,
                                        const std::function<bool(int)>& is_other) {
  std::vector<std::string> names = config.unrecorded().texts("layer_types");
  // An override of num_hidden_layers alone cuts a model, or lengthens one whose layers are all
  // full.
  const std::string full = name_of(LayerType::kFull);
  if (!names.empty() && std::ranges::count(names, full) == std::ssize(names))
    names.resize(layers, full);
  if (!names.empty() && std::ssize(names) < layers)
    fail<InvalidArgument>("layer_types has {} entries, but num_hidden_layers is {}", names.size(),
                          layers);
  std::vector<LayerType> types;
  for (int layer = 0; layer < layers; ++layer) {
    const bool is_full = names.empty() ? !is_other(layer) : names[layer] == full;
    if (!is_full && !names.empty() && names[layer] != name_of(other))
      fail<InvalidArgument>("layer_types has {}, which is not supported in this architecture",
                            names[layer]);
    types.push_back(is_full ? LayerType::kFull : other);
  }
  return types;
}

void set_windows(const Config& config, DecoderConfig& decoder, std::optional<int> default_window,
                 std::vector<LayerType> types) {
  constexpr const char* kKey = "sliding_window";
  const bool has_window = config.has(kKey) || (default_window && !config.is_set_to_null(kKey));
  if (std::ranges::count(types, LayerType::kSliding) == 0 || !has_window) {
    config.unrecorded().integers(kKey);
    return;
  }
  const int window = config.unrecorded().size(kKey, default_window, kPositionLimit);
  // Such layers could still differ from the others by their rope.
  if (window >= make_spec(decoder).max_positions && !decoder.sliding_rope) return;
  config.record(kKey, decoder.window = window);
  set_layer_types(config, decoder, std::move(types));
}

}  // namespace

DecoderConfig read_decoder(const Config& config, const Defaults& defaults) {
  check_activation(config.unrecorded(), defaults.is_gelu);
  return {.vocab_size = config.size("vocab_size", defaults.vocab_size),
          .hidden = config.size("hidden_size"),
          .layers = config.size("num_hidden_layers", std::nullopt, Config::kMaxLayers),
          .max_positions =
              config.size("max_position_embeddings", defaults.max_positions, kPositionLimit),
          .norm = {static_cast<float>(config.positive("rms_norm_eps", defaults.norm_epsilon))},
          .tied = config.flag("tie_word_embeddings", defaults.tied),
          .mlp = {.hidden = config.size("hidden_size"),
                  .width = config.size("intermediate_size", defaults.mlp_width),
                  .is_gelu = defaults.is_gelu}};
}

void read_layer_types(const Config& config, DecoderConfig& decoder, LayerType other,
                      const std::function<bool(int)>& is_other) {
  set_layer_types(config, decoder, find_layer_types(config, decoder.layers, other, is_other));
}

void read_windows(const Config& config, DecoderConfig& decoder, std::optional<int> default_window,
                  const std::function<bool(int)>& slides) {
  std::vector<LayerType> types =
      find_layer_types(config, decoder.layers, LayerType::kSliding, slides);
  const bool lacks_window =
      !config.has("sliding_window") && (!default_window || config.is_set_to_null("sliding_window"));
  if (lacks_window && std::ranges::count(types, LayerType::kSliding) > 0)
    fail<InvalidArgument>("some layers have sliding_attention, but sliding_window is not set");
  set_windows(config, decoder, default_window, std::move(types));
}

void read_common_window(const Config& config, DecoderConfig& decoder,
                        std::optional<int> default_window) {
  set_windows(config, decoder, default_window, std::vector(decoder.layers, LayerType::kSliding));
}

layers::MixtureOfExperts::Config read_experts(const Config& config, int experts, int width) {
  constexpr int kMaxExperts = 4096;
  if (experts > kMaxExperts)
    fail<InvalidArgument>("{} experts a layer are more than {}", experts, kMaxExperts);
  return {.hidden = config.size("hidden_size"),
          .width = width,
          .experts = experts,
          .route = {.top_k = config.size("num_experts_per_tok", std::nullopt, experts)}};
}

void read_shared_experts(const Config& config, layers::MixtureOfExperts::Config& experts,
                         int fallback) {
  const int count = config.count("n_shared_experts", fallback,
                                 Config::kMaxSize / static_cast<int>(experts.width));
  if (count > 0)
    experts.shared = {
        .hidden = experts.hidden, .width = count * experts.width, .name = "shared_experts"};
}

void read_expert_groups(const Config& config, layers::MixtureOfExperts::Config& experts,
                        std::optional<int> fallback) {
  op::Route& route = experts.route;
  route.groups = config.size("n_group", fallback, experts.experts);
  route.kept_groups = config.size("topk_group", fallback, route.groups);
  const int size = experts.experts / route.groups;
  if (experts.experts % route.groups != 0 || size < route.group_top ||
      size * route.kept_groups < route.top_k) {
    fail<InvalidArgument>("{} of {} experts cannot be chosen from the best {} of {} equal groups",
                          route.top_k, experts.experts, route.kept_groups, route.groups);
  }
}

void read_biased_routing(const Config& config, layers::MixtureOfExperts::Config& experts,
                         std::optional<int> default_groups) {
  experts.corrects_choice = true;
  experts.route.score = op::Route::Score::kSigmoid;
  experts.route.normalises = config.flag("norm_topk_prob", true);
  experts.route.group_top = 2;
  read_expert_groups(config, experts, default_groups);
}

std::function<bool(int)> read_sparse_layers(const Config& config) {
  return [step = config.size("decoder_sparse_step", 1),
          dense = config.integers("mlp_only_layers")](int layer) {
    return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  };
}

int read_prediction_layers(const Config& config) {
  constexpr int kMost = 64;
  return config.count("num_nextn_predict_layers",
                      config.unrecorded().count("num_mtp_layers", 1, kMost), kMost);
}

LlamaConfig::LlamaConfig(const Config& config, const Defaults& defaults)
    : DecoderConfig(read_decoder(config, defaults)) {
  attention = read_attention(config, defaults);
  if (!defaults.reads_own_rope)
    rope = read_rope(config, heads().head_dim, max_positions, defaults.rope);
}

void LlamaConfig::read_ropes(const Config& config, double full_theta, double sliding_theta) {
  RopePair pair =
      read_rope_pair(config, heads().head_dim, max_positions, full_theta, sliding_theta);
  rope = std::move(pair.full);
  sliding_rope = std::move(pair.sliding);
}

LlamaConfig read_llama_config(const Config& config) {
  LlamaConfig llama(config, {});
  llama.read_attention_bias(config);
  llama.mlp.has_bias = config.flag("mlp_bias", false);
  return llama;
}

}  // namespace lockstep::models
