#include "engine/setup/generation_config.h"

#include <algorithm>

#include "base/os/log.h"
#include "fields/request_fields.h"

namespace lockstep::engine {
namespace {

// transformers' name, and ours.
constexpr std::pair<std::string_view, std::string_view> kSamplingKeys[] = {
    {"temperature", "temperature"},
    {"top_p", "top_p"},
    {"top_k", "top_k"},
    {"min_p", "min_p"},
    {"repetition_penalty", "repetition_penalty"},
    {"presence_penalty", "presence_penalty"},
    {"frequency_penalty", "frequency_penalty"},
    {"max_new_tokens", "max_tokens"},
    {"stop_strings", "stop"}};

constexpr std::string_view kKeysThatChooseNoToken[] = {
    // The model's own: it reads its EOS ids, and max_model_len is its length.
    "eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id", "max_length",
    // Labels, and leftovers that transformers does not read.
    "transformers_version", "trust_remote_code", "attn_implementation", "chat_format",
    "max_window_size",
    // What transformers returns, and how it gets there.
    "output_attentions", "output_hidden_states", "output_scores", "output_logits",
    "return_dict_in_generate", "use_cache", "cache_implementation", "cache_config", "max_cache_len",
    "compile_config", "disable_compile", "continuous_batching_config", "low_memory",
    "prefill_chunk_size", "renormalize_logits", "remove_invalid_values",
    // Drafts, which are verified.
    "use_mtp", "is_assistant", "speculation_type", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    // Of beam search, which num_beams would have to turn on.
    "early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"};

// Features that the engine lacks, with the number that turns each off.
constexpr std::pair<std::string_view, double> kOffValues[] = {{"num_beams", 1},
                                                              {"num_return_sequences", 1},
                                                              {"typical_p", 1},
                                                              {"guidance_scale", 1},
                                                              {"encoder_repetition_penalty", 1},
                                                              {"min_length", 0},
                                                              {"min_new_tokens", 0},
                                                              {"epsilon_cutoff", 0},
                                                              {"eta_cutoff", 0},
                                                              {"penalty_alpha", 0},
                                                              {"no_repeat_ngram_size", 0},
                                                              {"encoder_no_repeat_ngram_size", 0}};

bool has_no_effect(std::string_view key, const Json& value) {
  if (value == Json(false) || value == Json(Json::Array())) return true;
  if (key.starts_with('_') || std::ranges::count(kKeysThatChooseNoToken, key) > 0) return true;
  return value.is_number() && std::ranges::count(kOffValues, std::pair(key, value.as_double())) > 0;
}

// Throws InvalidArgument, naming the key.
Json::Object read_sampling_settings(const Json& config) {
  Json settings = Json::Object{};
  SamplingParams checked;
  for (const auto& member : config.as_object()) {
    const std::string_view key = member.first;
    const Json& value = member.second;
    if (value.is_null() || key == "do_sample") continue;
    const auto* names =
        std::ranges::find(kSamplingKeys, key, [](const auto& pair) { return pair.first; });
    if (names != std::end(kSamplingKeys)) {
      under_key(key, [&] { set_sampling_field(checked, names->second, value); });
      settings.set(names->second, value);
    } else if (!has_no_effect(key, value)) {
      fail<InvalidArgument>("{} is {}, which is not supported", key, value.excerpt());
    }
  }
  checked.validate();
  const Json& samples = config["do_sample"];
  if (!samples.is_null() && !under_key("do_sample", [&] { return samples.as_bool(); }))
    settings.set("temperature", 0);
  return settings.as_object();
}

SamplingParams with_settings(SamplingParams params, const Json::Object& settings) {
  for (const auto& [name, value] : settings) set_sampling_field(params, name, value);
  return params;
}

}  // namespace

ModelSampling::ModelSampling(const std::filesystem::path& folder, GenerationConfig scope)
    : scope_(scope) {
  if (scope == GenerationConfig::kNeutral) return;
  const char* users = scope == GenerationConfig::kAuto ? "chats" : "requests";
  try {
    const std::optional<Json> config = read_model_json(folder / "generation_config.json");
    if (config) settings_ = read_sampling_settings(*config);
  } catch (const Error& error) {
    refusal_ = fmt::format(
        "the model's generation_config.json cannot be followed: {}. Set the option "
        "generation_config (--generation-config) to neutral to sample without it",
        error.what());
    log::warning("{} will be refused, since {}", users, refusal_);
  }
  if (settings_.empty()) return;
  log::info("{} take these defaults from generation_config.json: {}", users,
            Json(settings_).dump());
}

SamplingParams ModelSampling::apply(bool is_chat, SamplingParams params) const {
  if (scope_ == GenerationConfig::kAuto && !is_chat) return params;
  if (!refusal_.empty()) throw InvalidArgument(refusal_);
  return with_settings(std::move(params), settings_);
}

void ModelSampling::check_same(const std::filesystem::path& folder) const {
  if (scope_ == GenerationConfig::kNeutral || !refusal_.empty()) return;
  const std::filesystem::path path = folder / "generation_config.json";
  std::optional<Json> config = read_model_json(path);
  if (!config) return;
  try {
    const SamplingParams served = with_settings({}, settings_);
    // transformers 4 saves no value that is its default.
    if (served.temperature == 0 && (*config)["do_sample"].is_null())
      config->set("do_sample", false);
    const Json ours = to_json(served);
    const Json theirs = to_json(with_settings({}, read_sampling_settings(*config)));
    for (const auto& [name, value] : theirs.as_object()) {
      if (value == ours[name]) continue;
      fail<InvalidArgument>("{} is {}, not {}", name, value.excerpt(), ours[name].excerpt());
    }
  } catch (const InvalidArgument& error) {
    fail<ModelError>(
        "{} has other sampling settings than the engine: {}. An engine whose option "
        "generation_config is neutral does without them",
        path.string(), error.what());
  }
}

}  // namespace lockstep::engine
