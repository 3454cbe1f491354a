#include "models/common/decoder_layer.h"

#include "base/error.h"

namespace lockstep::models {

using namespace layers;

std::string layer_name(const DecoderConfig& config, int index) {
  return fmt::format("{}.layers.{}", config.prefix, index);
}

DecoderLayer::DecoderLayer(Context& context, int index, const DecoderConfig& c)
    : name_(layer_name(c, index)),
      type_(c.type_of(index)),
      rotates_(c.rotates(index)),
      residual_scale_(c.residual_scale),
      mixer_(make_mixer(context, c)),
      mlp_(make_mlp(context, c, c.has_experts(index))) {
  declare_norms(context, c);
}

DecoderLayer::Mixer DecoderLayer::make_mixer(Context& context, const DecoderConfig& c) const {
  if (type_ == LayerType::kLinear)
    return GatedDeltaNet(context, name_ + ".linear_attn", c.delta_net);
  const std::string name = name_ + ".self_attn";
  if (const auto* latent = std::get_if<LatentAttention::Config>(&c.attention))
    return LatentAttention(context, name, *latent);
  Attention::Config attention = std::get<Attention::Config>(c.attention);
  if (type_ == LayerType::kSliding) attention.window = c.window;
  return Attention(context, name, attention);
}

DecoderLayer::Mlp DecoderLayer::make_mlp(Context& context, const DecoderConfig& c,
                                         bool has_experts) const {
  if (has_experts) return MixtureOfExperts(context, name_ + "." + c.experts.block_name, c.experts);
  return GatedMlp(context, name_, c.mlp);
}

void DecoderLayer::declare_norms(Context& context, const DecoderConfig& c) {
  const auto norm = [&](const char* name) {
    return RmsNorm(context, fmt::format("{}.{}_layernorm", name_, name), c.hidden, c.norm);
  };
  if (c.norms != Norms::kAfter) {
    mixer_norms_.before = norm("input");
    mlp_norms_.before = norm(c.norms == Norms::kBoth ? "pre_feedforward" : "post_attention");
  }
  if (c.norms != Norms::kBefore) {
    mixer_norms_.after = norm("post_attention");
    mlp_norms_.after = norm("post_feedforward");
  }
}

Value DecoderLayer::record(Recorder& r, Value x, const Angles& angles, Rows rows) const {
  x = add_block(r, x, mixer_norms_, [&](Value in) { return mix(r, in, angles); });
  if (rows == Rows::kOutput) x = r.record(op::SelectRows{}, {x});
  return add_block(r, x, mlp_norms_, [&](Value in) {
    return std::visit([&](const auto& mlp) { return mlp.record(r, in); }, mlp_);
  });
}

Value DecoderLayer::mix(Recorder& r, Value x, const Angles& angles) const {
  if (const auto* linear = std::get_if<GatedDeltaNet>(&mixer_)) return linear->record(r, x);
  if (const auto* latent = std::get_if<LatentAttention>(&mixer_))
    return latent->record(r, x, angles.full);
  const Value own = type_ == LayerType::kSliding ? angles.sliding : angles.full;
  return std::get<Attention>(mixer_).record(r, x, rotates_ ? std::optional(own) : std::nullopt);
}

Value DecoderLayer::add_block(Recorder& r, Value x, const BlockNorms& norms,
                              const std::function<Value(Value)>& block) const {
  Value change = block(norms.before ? norms.before->record(r, x) : r.record(op::Cast{}, {x}));
  if (norms.after) change = norms.after->record_in_float32(r, change);
  return r.record(op::Add{}, {x, r.record(op::Scale{residual_scale_}, {change})});
}

}  // namespace lockstep::models
