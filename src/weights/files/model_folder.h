#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "base/os/file_stamp.h"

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

/// Those files as they were at one moment. Make it before they are read, and check it afterwards.
class ModelFolder {
 public:
  /// Of each file's content, by its name. kAbsent stands for one that the folder lacks.
  using Hashes = std::map<std::string, uint64_t>;
  static constexpr uint64_t kAbsent = 0;

  /// Throws ModelError.
  explicit ModelFolder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  const Hashes& hashes() const { return hashes_; }
  bool has(const std::string& file) const { return hashes_.at(file) != kAbsent; }

  /// These throw ModelError, naming the file.
  void check_unchanged() const { stamps_.check_unchanged(); }
  void check_has_hashes(const Hashes& expected) const;

 private:
  void add(const char* file);

  std::filesystem::path path_;
  FileStamps stamps_;
  Hashes hashes_;
};

}  // namespace lockstep::weights
