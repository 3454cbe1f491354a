#include "engine/setup/served_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json/json.h"
#include "engine/setup/tokenizer_difference.h"
#include "text/tokenizer/eos_token.h"
#include "text/tokenizer/tokenizer_config.h"
#include "weights/files/checkpoint.h"

namespace lockstep::engine {
namespace {

using weights::ModelFolder;

[[noreturn]] void refuse(const ModelFolder& next, std::string_view what, std::string_view how) {
  fail<ModelError>(
      "the {} in {} is not the engine's: {}. An update changes only the weights, so "
      "start a new engine for this model",
      what, next.path().string(), how);
}

std::string value_of(const std::map<std::string, std::string>& settings, const std::string& key) {
  return settings.contains(key) ? settings.at(key) : "unset";
}

// transformers adds the tokens of this older file, unless tokenizer_config.json has its own list.
void check_added_tokens(const ModelFolder& folder, const text::Tokenizer& tokenizer) {
  const auto read = [&](const char* file) {
    Json json = read_model_json(folder.path_of(file)).value_or(Json());
    return json.is_object() ? json : Json(Json::Object());
  };
  if (!folder.has(weights::kAddedTokensFile) ||
      read(weights::kTokenizerConfigFile).find("added_tokens_decoder") != nullptr) {
    return;
  }
  const Json added = read(weights::kAddedTokensFile);
  for (const auto& [token, id] : added.as_object()) {
    const std::vector<TokenId> ids = tokenizer.encode(token, /*add_special_tokens=*/false);
    const auto is_token = [&](int64_t one) {
      return tokenizer.spelling(static_cast<TokenId>(one), /*skip_special_tokens=*/false) == token;
    };
    if ((id.is_int() && is_token(id.as_int())) || std::ranges::any_of(ids, is_token)) continue;
    fail<ModelError>(
        "{} adds the token {}, which {} lacks; save the tokenizer again with transformers",
        folder.path_of(weights::kAddedTokensFile).string(), token, weights::kTokenizerFile);
  }
}

}  // namespace

std::shared_ptr<const text::Tokenizer> load_tokenizer(const EngineOptions& options) {
  if (options.skip_tokenizer_init) return nullptr;
  return text::Tokenizer::load(weights::tokenizer_folder(options),
                               text::model_type_in(options.model));
}

ServedModel::ServedModel(const EngineOptions& options)
    : folder_(options),
      uses_own_tokenizer_(options.tokenizer.empty() && !options.skip_tokenizer_init),
      uses_own_template_(options.chat_template.empty()),
      overrides_(options.hf_overrides) {
  for (const auto& [file, hash] : folder_.hashes()) {
    if (folder_.has(file) && file != weights::kAddedTokensFile) files_.push_back(file);
  }
  if (options.load_format != LoadFormat::kDummy) {
    const weights::Checkpoint checkpoint(folder_.path());
    weight_stamps_ = checkpoint.stamps();
    for (const auto& path : checkpoint.files())
      files_.push_back(path.lexically_relative(folder_.path()));
  }
  spec_ = models::read_model_spec(folder_.path(), overrides_);
  model_type_ = text::model_type_in(folder_.path());
  tokenizer_ = load_tokenizer(options);
  if (tokenizer_) check_added_tokens(folder_, *tokenizer_);
  chat_template_ = text::ChatTemplate::load(weights::tokenizer_folder(options));
  templates_ = chat_template_->info();
  if (tokenizer_) tokenizer_eos_ = text::find_eos_token(templates_, *tokenizer_, spec_.vocab_size);
  if (spec_.vision) image_processor_ = image::Processor::load_if_present(folder_.path());
}

void ServedModel::check_files_unchanged() const {
  folder_.check_unchanged();
  weight_stamps_.check_unchanged();
}

void ServedModel::check_fits(const ModelFolder& next) const {
  if (next.hashes() == folder_.hashes()) return;
  if (next.has(weights::kConfigFile)) check_config(next);
  if (uses_own_tokenizer_) {
    if (const auto how = tokenizer_difference(next)) refuse(next, "tokenizer", *how);
    if (const auto found = template_difference(next)) refuse(next, found->first, found->second);
  }
  if (image_processor_) {
    const std::optional<image::Processor> other = image::Processor::load_if_present(next.path());
    if (other && other != image_processor_)
      refuse(next, "image processor", "it resizes, cuts or normalises otherwise");
  }
}

void ServedModel::check_config(const ModelFolder& next) const {
  const models::ModelSpec other = models::read_model_spec(next.path(), overrides_);
  std::map<std::string, std::string> either = spec_.settings;
  either.insert(other.settings.begin(), other.settings.end());
  std::vector<std::string> changes;
  for (const auto& [key, any] : either) {
    const std::string ours = value_of(spec_.settings, key);
    const std::string theirs = value_of(other.settings, key);
    if (ours != theirs) changes.push_back(fmt::format("{} is {}, not {}", key, theirs, ours));
  }
  if (!changes.empty()) refuse(next, "config", fmt::to_string(fmt::join(changes, "; ")));

  // A folder that leaves a file out loses the ids in it.
  const auto is_left_out = [&](const char* file) { return folder_.has(file) && !next.has(file); };
  const bool lacks_tokenizer =
      is_left_out(weights::kTokenizerConfigFile) || is_left_out(weights::kTokenizerFile);
  const bool is_partial =
      is_left_out(weights::kGenerationConfigFile) || (uses_own_tokenizer_ && lacks_tokenizer);
  const std::set<TokenId> ours = further_eos_ids(spec_);
  const std::set<TokenId> theirs = further_eos_ids(other);
  if (is_partial ? std::ranges::includes(ours, theirs) : ours == theirs) return;
  refuse(next, "config",
         fmt::format("eos_token_id is {}, not {}", other.eos_token_ids, spec_.eos_token_ids));
}

std::vector<TokenId> ServedModel::eos_tokens() const {
  std::vector<TokenId> tokens = spec_.eos_token_ids;
  if (tokenizer_eos_) tokens.push_back(*tokenizer_eos_);
  return tokens;
}

// The tokenizer's own ends a sample in any case, and transformers' Trainer adds it to the configs.
std::set<TokenId> ServedModel::further_eos_ids(const models::ModelSpec& spec) const {
  std::set<TokenId> ids(spec.eos_token_ids.begin(), spec.eos_token_ids.end());
  if (tokenizer_eos_) ids.erase(*tokenizer_eos_);
  return ids;
}

std::optional<std::string> ServedModel::tokenizer_difference(const ModelFolder& other) const {
  const auto theirs = tokenizer_ ? text::Tokenizer::load(other.path(), model_type_) : nullptr;
  if (!theirs) return std::nullopt;
  check_added_tokens(other, *theirs);
  TokenizerInfo config = text::ChatTemplate::load(other.path()).info();
  return find_difference(*tokenizer_, *theirs, spec_.vocab_size,
                         config.special_tokens["pad_token"]);
}

std::optional<ServedModel::Difference> ServedModel::template_difference(
    const ModelFolder& next) const {
  const TokenizerInfo other = text::ChatTemplate::load(next.path()).info();
  if (uses_own_template_ && !other.chat_template.empty() && !templates_.chat_template.empty() &&
      other.chat_template != templates_.chat_template) {
    return Difference{"chat template", "its text differs"};
  }
  const char* for_tools = weights::kToolUseTemplateFile;
  if (uses_own_template_ && next.has(for_tools) && folder_.has(for_tools) &&
      next.hashes().at(for_tools) != folder_.hashes().at(for_tools)) {
    return Difference{"chat template", fmt::format("the text of {} differs", for_tools)};
  }
  // Trainers set a pad_token of their own, which no prompt holds.
  for (const auto& [name, ours] : templates_.special_tokens) {
    const auto theirs = other.special_tokens.find(name);
    if (name == "pad_token" || theirs == other.special_tokens.end()) continue;
    if (theirs->second != ours)
      return Difference{"tokenizer",
                        fmt::format("its {} is {}, not {}", name, theirs->second, ours)};
  }
  return std::nullopt;
}

bool ServedModel::renders_like(const ModelFolder& other) const {
  return !templates_.chat_template.empty() && !template_difference(other);
}

std::optional<TokenId> ServedModel::other_eos_token(const TokenizerInfo& other) const {
  const auto eos = text::find_eos_token(other, *tokenizer_, spec_.vocab_size);
  if (!eos || eos == tokenizer_eos_ || std::ranges::count(spec_.eos_token_ids, *eos) > 0)
    return std::nullopt;
  return eos;
}

}  // namespace lockstep::engine
