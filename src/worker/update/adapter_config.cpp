#include "worker/update/adapter_config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/common/config.h"
#include "weights/table/names.h"

namespace lockstep::worker {
namespace {

constexpr int kDefaultRank = 8;
constexpr int kDefaultAlpha = 8;

constexpr std::pair<std::string_view, std::string_view> kUnsupported[] = {
    {"use_dora", "DoRA"},
    {"alora_invocation_tokens", "activated LoRA (aLoRA)"},
    {"modules_to_save", "replacing whole modules"},
    {"lora_bias", "a bias in lora_B"},
    {"trainable_token_indices", "training single tokens"},
    {"layer_replication", "replicating layers"},
    {"target_parameters", "LoRA on bare parameters, such as routed experts,"}};

// Of the fields that are named as PEFT's variants are, those that leave plain LoRA behind.
constexpr std::string_view kHarmless[] = {"use_rslora", "runtime_config", "eva_config",
                                          "velora_config"};

// The other ways, such as PiSSA, change the base model as well.
constexpr std::string_view kPlainInitialisations[] = {"gaussian", "eva", "orthogonal"};

// A config has the trainer's names, in which a text model may lie inside a larger one.
bool is_spelled(const std::string& module, const auto& matches) {
  return std::ranges::any_of(weights::spellings_of(module), matches);
}

bool is_set(const Json& value) {
  if (value.is_bool()) return value.as_bool();
  if (value.is_array()) return !value.as_array().empty();
  if (value.is_object()) return !value.as_object().empty();
  return !value.is_null();
}

void refuse_variants(const Json& json) {
  for (const auto& [field, what] : kUnsupported) {
    if (is_set(json[field])) fail<InvalidArgument>("{} is set; {} is not supported", field, what);
  }
  // Also those that later versions of PEFT add.
  for (const auto& [field, value] : json.as_object()) {
    const bool is_variant = field.starts_with("use_") || field.ends_with("_config");
    if (is_variant && is_set(value) && std::ranges::count(kHarmless, field) == 0)
      fail<InvalidArgument>("{} is set; that variant of LoRA is not supported", field);
  }
}

void require_plain_lora(const Json& json) {
  const models::Config config(json);
  if (const std::string type = config.text("peft_type", "LORA"); type != "LORA")
    fail<InvalidArgument>("peft_type is {}; only LORA is supported", type);
  refuse_variants(json);
  if (const std::string bias = config.text("bias", "none"); bias != "none")
    fail<InvalidArgument>("bias is \"{}\"; trained biases are not supported", bias);
  const Json& start = json["init_lora_weights"];
  if (start.is_string() && std::ranges::count(kPlainInitialisations, start.as_string()) == 0) {
    fail<InvalidArgument>(
        "init_lora_weights is {}, which is not supported; have PEFT convert the adapter to plain "
        "LoRA as it saves (path_initial_model_for_weight_conversion)",
        start.excerpt());
  }
}

double read_alpha(const Json& object, std::string_view key) {
  if (object.find(key) == nullptr) return kDefaultAlpha;
  const Json& value = object[key];
  if (!value.is_number() || !std::isfinite(static_cast<float>(value.as_double())))
    fail<InvalidArgument>("the alpha {} is {}; it must be a finite number", key, value.excerpt());
  return value.as_double();
}

double read_rank(const Json& object, std::string_view key) {
  return models::Config(object).size(key, kDefaultRank);
}

std::vector<std::pair<text::Regex, double>> read_patterns(const Json& patterns,
                                                          double (*read)(const Json&,
                                                                         std::string_view)) {
  std::vector<std::pair<text::Regex, double>> result;
  if (patterns.is_null()) return result;
  for (const auto& [key, value] : patterns.as_object())
    result.emplace_back(text::Regex(fmt::format(R"(\A(?:.*\.)?(?:{})\z)", key)),
                        read(patterns, key));
  return result;
}

std::vector<text::Regex> read_layer_numbers(const models::Config& config) {
  std::vector<text::Regex> numbers;
  for (const std::string& list : config.texts("layers_pattern")) {
    if (!list.empty()) numbers.emplace_back(fmt::format(R"((?:\A|\.){}\.\K\d+(?=\.))", list));
  }
  if (numbers.empty()) numbers.emplace_back(R"(\.[^.]*\.\K\d+(?=\.))");
  return numbers;
}

}  // namespace

AdapterConfig::Selection::Selection(const Json& value) {
  if (value.is_string()) {
    pattern_.emplace(fmt::format(R"(\A(?:{})\z)", value.as_string()));
    return;
  }
  for (const Json& name : value.as_array()) names_.push_back(name.as_string());
}

bool AdapterConfig::Selection::has(const std::string& module) const {
  return is_exact_for(module) || std::ranges::any_of(names_, [&](const std::string& name) {
           return is_spelled(module,
                             [&](const std::string& full) { return full.ends_with("." + name); });
         });
}

bool AdapterConfig::Selection::is_exact_for(const std::string& module) const {
  return is_spelled(module, [&](const std::string& full) {
    return pattern_ ? pattern_->find(full).has_value() : std::ranges::count(names_, full) > 0;
  });
}

double AdapterConfig::Overrides::of(const std::string& module) const {
  for (const auto& [pattern, value] : patterns) {
    if (is_spelled(module, [&](const std::string& full) { return pattern.find(full).has_value(); }))
      return value;
  }
  return fallback;
}

AdapterConfig::AdapterConfig(std::string_view json) {
  try {
    read(Json::parse(json));
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("in its config, {}", error.what());
  }
}

void AdapterConfig::read(const Json& json) {
  require_plain_lora(json);
  const models::Config config(json);
  ranks_ = {read_rank(json, "r"), read_patterns(json["rank_pattern"], read_rank)};
  alphas_ = {read_alpha(json, "lora_alpha"), read_patterns(json["alpha_pattern"], read_alpha)};
  is_rank_stabilised_ = config.flag("use_rslora", false);
  const Json& targets = json["target_modules"];
  if (is_set(targets) && targets != Json("all-linear")) targets_.emplace(targets);
  if (is_set(json["exclude_modules"])) excluded_.emplace(json["exclude_modules"]);
  layers_ = config.integers("layers_to_transform");
  layer_numbers_ = read_layer_numbers(config);
}

std::optional<bool> AdapterConfig::targets(const std::string& module) const {
  if (excluded_ && excluded_->has(module)) return false;
  if (!targets_) return std::nullopt;
  return targets_->is_exact_for(module) || (targets_->has(module) && is_in_chosen_layer(module));
}

bool AdapterConfig::is_in_chosen_layer(const std::string& module) const {
  if (layers_.empty()) return true;
  for (const text::Regex& pattern : layer_numbers_) {
    const auto match = pattern.find(module);
    if (!match) continue;
    const std::string number = module.substr(match->begin, match->end - match->begin);
    return std::ranges::any_of(layers_,
                               [&](int64_t layer) { return std::to_string(layer) == number; });
  }
  return false;
}

int64_t AdapterConfig::rank(const std::string& module) const {
  return static_cast<int64_t>(ranks_.of(module));
}

float AdapterConfig::scale(const std::string& module) const {
  const double rank = ranks_.of(module);
  return static_cast<float>(alphas_.of(module) / (is_rank_stabilised_ ? std::sqrt(rank) : rank));
}

}  // namespace lockstep::worker
