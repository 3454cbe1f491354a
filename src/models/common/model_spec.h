#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/context.h"

namespace lockstep::models {

/// Which of a batch's rows get a hidden state: all, or Batch::output_rows.
enum class Rows : uint8_t { kAll, kOutput };

/// A causal language model, in two halves: few of a step's rows need logits.
class Model {
 public:
  virtual ~Model() = default;

  /// From the batch's tokens to their last hidden states. A stage of a pipeline records its own
  /// layers, between two layers::Handover, and only the last has logits.
  virtual Value record_hidden(Recorder& r, Rows rows) const = 0;
  virtual Value record_logits(Recorder& r, Value hidden) const = 0;
  /// What a drafter goes on from.
  virtual Value record_draft_state(Recorder& r, Value hidden) const = 0;
};

/// From an image tile to the embeddings of its tokens, in two halves with different rows.
class VisionEncoder {
 public:
  virtual ~VisionEncoder() = default;

  /// A row for each patch, in and out.
  virtual Value record_patches(Recorder& r, Value pixels) const = 0;
  /// A row for each token, which comes in as the rows of its patches side by side.
  virtual Value record_tokens(Recorder& r, Value merged) const = 0;
};

/// An image tile is a square of patches, which are squares of pixels. `merge` x `merge` patches
/// make a token.
struct VisionSpec {
  static constexpr int kChannels = 3;

  int tile_size = 0;
  int patch_size = 0;
  int hidden = 0;
  int merge = 1;

  int side() const { return tile_size / patch_size; }
  int patches() const { return side() * side(); }
  int tokens() const { return patches() / (merge * merge); }
  int64_t patch_width() const { return int64_t{kChannels} * patch_size * patch_size; }
  int64_t merged_width() const { return int64_t{hidden} * merge * merge; }
};

/// What the engine needs to know of a model, whatever its family.
struct ModelSpec {
  std::string architecture;
  int vocab_size = 0;
  int hidden_size = 0;
  int positions = 0;      ///< The default of max_model_len.
  int max_positions = 0;  ///< Its limit.
  int layers = 0;
  std::vector<int> expert_layers;
  int experts_per_token = 0;
  bool drafter_has_experts = false;
  weights::ExpertLayout expert_layout = weights::ExpertLayout::kStacked;
  weights::QuantizationConfig quantization;
  bool is_recurrent = false;
  /// Whether its arithmetic changes once max_model_len is past `positions`.
  bool has_long_rope = false;
  std::vector<TokenId> eos_token_ids;  ///< Of the config and the generation config.
  /// All in config.json that decides the arithmetic, whatever its spelling there.
  std::map<std::string, std::string> settings;
  std::vector<std::string> unknown_keys;  ///< Of config.json. transformers ignores them too.
  std::function<std::unique_ptr<Model>(layers::Context&)> build;
  /// Set if it has a multi-token-prediction layer: a model whose every token comes with the draft
  /// state that predicted it, from the rows at `states`.
  std::function<std::unique_ptr<Model>(layers::Context&, Location states)> build_drafter;
  /// These two are set if it takes images.
  std::optional<VisionSpec> vision;
  std::function<std::unique_ptr<VisionEncoder>(layers::Context&)> build_encoder;

  EngineOptions resolved(EngineOptions options) const {
    options.max_model_len = options.max_model_len.value_or(positions);
    return options;
  }

  weights::Precision precision(const EngineOptions& options) const {
    if (options.quantization == Quantization::kMxfp4 && !uses_experts(options))
      throw InvalidArgument("mxfp4 quantises only experts, and this " + architecture + " has none");
    return {options.dtype, options.quantization, quantization};
  }

  int tile_tokens() const { return vision ? vision->tokens() : 0; }
  bool uses_experts(const EngineOptions& options) const {
    return !expert_layers.empty() ||
           (drafter_has_experts && options.speculative_method == SpeculativeMethod::kMtp);
  }
};

}  // namespace lockstep::models
