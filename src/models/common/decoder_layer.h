#pragma once

#include "models/common/decoder.h"

namespace lockstep::models {

/// The rotary angles of a batch, for each type of layer.
struct Angles {
  Value full;
  Value sliding;
};

/// Such as "model.layers.3".
std::string layer_name(const DecoderConfig& config, int index);

/// Two blocks, each of which adds to the residual: one mixes tokens, and one is an MLP or experts.
class DecoderLayer {
 public:
  DecoderLayer(layers::Context& context, int index, const DecoderConfig& config);

  /// With Rows::kOutput, only those rows go through the MLP. The others have written their KV by
  /// then.
  Value record(Recorder& r, Value x, const Angles& angles, Rows rows) const;

 private:
  using Mixer = std::variant<layers::Attention, layers::LatentAttention, layers::GatedDeltaNet>;
  using Mlp = std::variant<layers::GatedMlp, layers::MixtureOfExperts>;

  struct BlockNorms {
    std::optional<layers::RmsNorm> before;
    std::optional<layers::RmsNorm> after;
  };

  Mixer make_mixer(layers::Context& context, const DecoderConfig& config) const;
  Mlp make_mlp(layers::Context& context, const DecoderConfig& config, bool has_experts) const;
  void declare_norms(layers::Context& context, const DecoderConfig& config);
  Value mix(Recorder& r, Value x, const Angles& angles) const;
  Value add_block(Recorder& r, Value x, const BlockNorms& norms,
                  const std::function<Value(Value)>& block) const;

  std::string name_;
  LayerType type_;
  bool rotates_;
  float residual_scale_;
  Mixer mixer_;
  Mlp mlp_;
  BlockNorms mixer_norms_;
  BlockNorms mlp_norms_;
};

}  // namespace lockstep::models
