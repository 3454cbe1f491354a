#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "base/json/json.h"

namespace lockstep::text {

/// tokenizer_config.json and special_tokens_map.json, and what transformers lets them change of
/// tokenizer.json. Methods throw InvalidArgument for a setting that is wrong or unsupported.
class TokenizerConfig {
 public:
  /// Either file may be absent. Throws ModelError.
  static TokenizerConfig load(const std::filesystem::path& folder);

  const Json& operator[](std::string_view key) const { return settings_[key]; }
  /// By names such as "eos_token".
  std::map<std::string, std::string> special_tokens() const;

  /// The "added_tokens" of tokenizer.json, and after them those that only these files list.
  Json::Array added_tokens(const Json& file) const;
  /// An object of the "normalizer", "pre_tokenizer" and "decoder" to use with tokenizer.json.
  Json stages(const Json& file, std::string_view model_type) const;

 private:
  explicit TokenizerConfig(Json settings) : settings_(std::move(settings)) {}

  Json::Object named_tokens() const;
  bool has_class(std::string_view name) const;
  Json sentencepiece_stages() const;
  void check_prefix_space(const Json& pre_tokenizer) const;

  Json settings_;
};

/// The "model_type" in a folder's config.json, or nothing. Throws ModelError.
std::string model_type_in(const std::filesystem::path& folder);

/// For a folder without tokenizer.json, the end of an error's message: how to make that file, if
/// there is a tokenizer of another kind.
std::string advice_on_converting(const std::filesystem::path& folder);

/// One of a model's files, or an empty object if it is absent. Throws ModelError.
Json read_model_object(const std::filesystem::path& path);

}  // namespace lockstep::text
