#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "image/processor.h"
#include "lockstep/info.h"
#include "models/model.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"
#include "weights/files/model_folder.h"

namespace lockstep::engine {

/// Null if the model has none, or the resolved options skip it.
std::shared_ptr<const text::Tokenizer> load_tokenizer(const EngineOptions& options);

/// What an engine has taken from its model's folder for good: all but the weights' values. The
/// folder itself may be saved over or removed later. Its functions throw ModelError.
class ServedModel {
 public:
  /// The options have been resolved.
  explicit ServedModel(const EngineOptions& options);

  const std::shared_ptr<const text::Tokenizer>& tokenizer() const { return tokenizer_; }
  const text::ChatTemplate& chat_template() const { return *chat_template_; }
  /// Those of the configs, and the tokenizer's.
  std::vector<TokenId> eos_tokens() const;
  /// See Engine::model_files().
  const std::vector<std::string>& files() const { return files_; }
  std::filesystem::path path_of(const std::string& file) const { return folder_.path_of(file); }
  void check_files_unchanged() const;

  /// An update takes only the weights from a folder. This throws if the folder's other files differ
  /// from ours in a way that changes results, and names the first difference. A file that the
  /// folder lacks counts as equal.
  void check_fits(const weights::ModelFolder& next) const;

  /// These compare the tokenizer's files in another folder with the model's.
  std::optional<std::string> tokenizer_difference(const weights::ModelFolder& other) const;
  bool renders_like(const weights::ModelFolder& other) const;
  /// Its eos_token, unless that ends samples already.
  std::optional<TokenId> other_eos_token(const TokenizerInfo& other) const;

 private:
  /// What differs, and how.
  using Difference = std::pair<std::string, std::string>;

  void check_config(const weights::ModelFolder& next) const;
  std::set<TokenId> further_eos_ids(const models::ModelSpec& spec) const;
  std::optional<Difference> template_difference(const weights::ModelFolder& next) const;

  weights::ModelFolder folder_;
  // What the options give in place of the model's own holds for an update's folder too.
  bool uses_own_tokenizer_;
  bool uses_own_template_;
  std::string overrides_;
  std::string model_type_;
  FileStamps weight_stamps_;
  std::vector<std::string> files_;
  models::ModelSpec spec_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  std::optional<text::ChatTemplate> chat_template_;
  TokenizerInfo templates_;
  std::optional<TokenId> tokenizer_eos_;
  std::optional<image::Processor> image_processor_;
};

}  // namespace lockstep::engine
