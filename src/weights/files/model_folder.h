#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "base/os/file_stamp.h"
#include "lockstep/options.h"

namespace lockstep::weights {

/// Every file that an engine reads from a model's folder, apart from the weights.
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationConfigFile = "generation_config.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kToolUseTemplateFile = "additional_chat_templates/tool_use.jinja";
inline constexpr const char* kTextFiles[] = {
    kTokenizerConfigFile, "special_tokens_map.json", kAddedTokensFile, "chat_template.jinja",
    "chat_template.json", kToolUseTemplateFile,      kTokenizerFile};
inline constexpr const char* kImageFiles[] = {"processor_config.json", "preprocessor_config.json"};

/// The folder with an engine's kTextFiles, once its options have been resolved.
inline const std::string& tokenizer_folder(const EngineOptions& options) {
  return options.tokenizer.empty() ? options.model : options.tokenizer;
}

/// Those files as they were at one moment. Make it before they are read, and check it afterwards.
class ModelFolder {
 public:
  /// Of each file's content, by its name. kAbsent stands for one that the folder lacks.
  using Hashes = std::map<std::string, uint64_t>;
  static constexpr uint64_t kAbsent = 0;

  /// These throw ModelError.
  explicit ModelFolder(const std::filesystem::path& path) : ModelFolder(path, path) {}
  explicit ModelFolder(const EngineOptions& resolved)
      : ModelFolder(resolved.model, tokenizer_folder(resolved)) {}

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path path_of(const std::string& file) const;
  const Hashes& hashes() const { return hashes_; }
  bool has(const std::string& file) const { return hashes_.at(file) != kAbsent; }

  /// These throw ModelError, naming the file.
  void check_unchanged() const { stamps_.check_unchanged(); }
  void check_has_hashes(const Hashes& expected) const;

 private:
  ModelFolder(std::filesystem::path path, std::filesystem::path text_path);

  void add(const char* file);

  std::filesystem::path path_;
  std::filesystem::path text_path_;
  FileStamps stamps_;
  Hashes hashes_;
};

}  // namespace lockstep::weights
