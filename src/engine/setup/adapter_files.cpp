#include "engine/setup/adapter_files.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json/json.h"
#include "base/os/log.h"
#include "weights/hub/hub_cache.h"

namespace lockstep::engine {
namespace {

namespace fs = std::filesystem;

// A trainer's own folder tells nothing about the model that was in it.
std::string hub_name_of(const std::string& model) {
  std::error_code ignored;
  const bool is_name = std::ranges::count(model, '/') == 1 && !model.starts_with('/') &&
                       !model.starts_with('.') && !fs::exists(model, ignored);
  return is_name ? model : weights::repo_of(model);
}

// Only a warning, since mirrors and renamed models have the same weights.
void compare_base_models(const fs::path& folder, const Json& config, const std::string& served) {
  const Json& given = config.is_object() ? config["base_model_name_or_path"] : config;
  const std::string trained_on = given.is_string() ? hub_name_of(given.as_string()) : "";
  const std::string name = weights::repo_of(served);
  if (trained_on.empty() || name.empty() || lower_case(trained_on) == lower_case(name)) return;
  log::warning("the adapter in {} was trained on {} (base_model_name_or_path), but the model is {}",
               folder.string(), trained_on, name);
}

}  // namespace

AdapterFiles::AdapterFiles(const fs::path& folder, const ServedModel& model,
                           const EngineOptions& options) {
  origin_->files = {weights::kAdapterConfigFile, weights::kAdapterWeightsFile};
  for (const std::string& file : origin_->files) origin_->stamps.add(folder / file);
  for (const char* file : weights::kTextFiles) origin_->stamps.add(folder / file);
  tensors_.emplace(folder);
  if (options.follow_saved_tokenizers) read_tokenizer(weights::ModelFolder(folder), model, options);
  origin_->stamps.check_unchanged();
  compare_base_models(folder, Json::parse(adapter().config_json), options.model);
}

void AdapterFiles::read_tokenizer(const weights::ModelFolder& folder, const ServedModel& model,
                                  const EngineOptions& options) {
  if (!model.tokenizer()) return;
  if (const auto difference = model.tokenizer_difference(folder)) {
    fail<ModelError>(
        "the tokenizer beside the adapter in {} is not the model's: {}. Merge the adapter, and "
        "serve "
        "that model with its tokenizer",
        folder.path().string(), *difference);
  }
  const text::ChatTemplate saved = text::ChatTemplate::load(folder.path());
  const std::string source = saved.info().chat_template;
  if (options.chat_template.empty() && !source.empty() && !model.renders_like(folder)) {
    // A template that was saved alone has no special tokens of its own.
    const bool is_alone = !folder.has(weights::kTokenizerConfigFile);
    origin_->chat_template = is_alone ? model.chat_template().replaced_by(source) : saved;
    log::info("the adapter in {} has its own chat template, which its chats use",
              folder.path().string());
  }
  origin_->eos_token = model.other_eos_token(saved.info());
  if (!origin_->chat_template && !origin_->eos_token) return;
  for (const char* file : weights::kTextFiles) {
    if (folder.has(file)) origin_->files.insert(file);
  }
}

}  // namespace lockstep::engine
