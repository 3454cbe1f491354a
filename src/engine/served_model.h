#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "image/processor.h"
#include "lockstep/info.h"
#include "models/model.h"
#include "text/tokenizer.h"
#include "weights/model_folder.h"

namespace lockstep::engine {

/// What an engine has taken from its model's folder for good: all but the weights' values. The
/// folder itself may be saved over or removed later. Its functions throw ModelError.
class ServedModel {
 public:
  /// The options have been resolved.
  explicit ServedModel(const EngineOptions& options);

  const std::shared_ptr<const text::Tokenizer>& tokenizer() const { return tokenizer_; }
  /// See Engine::model_files().
  const std::vector<std::string>& files() const { return files_; }
  void check_files_unchanged() const;

  /// Names the first thing with which the folder's weights would give other results here than in an
  /// engine that starts from it. What the folder leaves out is taken to be the same.
  void check_fits(const weights::ModelFolder& next) const;

 private:
  void check_config(const weights::ModelFolder& next) const;
  std::set<TokenId> further_eos_ids(const models::ModelSpec& spec) const;
  void check_tokenizer(const weights::ModelFolder& next) const;
  void check_templates(const weights::ModelFolder& next) const;

  weights::ModelFolder folder_;
  FileStamps weight_stamps_;
  std::vector<std::string> files_;
  models::ModelSpec spec_;
  std::shared_ptr<const text::Tokenizer> tokenizer_;
  TokenizerInfo templates_;
  std::optional<image::Processor> image_processor_;
};

}  // namespace lockstep::engine
