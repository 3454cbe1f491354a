#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "layers/context.h"
#include "platform/recorder.h"

namespace lockstep::models {

/// Which of a batch's rows get a hidden state: all, or Batch::output_rows.
enum class Rows : uint8_t { kAll, kOutput };

/// A causal language model, in two halves: few of a step's rows need logits.
class Model {
 public:
  virtual ~Model() = default;

  /// From the batch's tokens to their last hidden states.
  virtual Value record_hidden(Recorder& r, Rows rows) const = 0;
  virtual Value record_logits(Recorder& r, Value hidden) const = 0;
  /// What a drafter goes on from.
  virtual Value record_draft_state(Recorder& r, Value hidden) const = 0;
};

/// What the engine needs to know of a model, whatever its family.
struct ModelSpec {
  std::string architecture;
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  bool has_experts = false;
  bool drafter_has_experts = false;
  std::vector<TokenId> eos_token_ids;  ///< Of the config and the generation config.
  uint64_t config_hash = 0;            ///< Lets ranks on several hosts compare their copies.
  std::function<std::unique_ptr<Model>(layers::Context&)> build;
  /// Set if it has a multi-token-prediction layer: a model whose every token comes with the draft
  /// state that predicted it, from the rows at `states`.
  std::function<std::unique_ptr<Model>(layers::Context&, Location states)> build_drafter;

  bool uses_experts(const EngineOptions& options) const {
    return has_experts ||
           (drafter_has_experts && options.speculative_method == SpeculativeMethod::kMtp);
  }
};

/// Throws ModelError, naming what is unknown, unsupported or inconsistent.
ModelSpec read_model_spec(const std::filesystem::path& folder);

}  // namespace lockstep::models
