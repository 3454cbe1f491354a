#include "models/common/decoder.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::models {
namespace {

using namespace layers;

std::string layer_name(const DecoderConfig& c, int index) {
  return fmt::format("{}.layers.{}", c.prefix, index);
}

class DecoderLayer {
 public:
  DecoderLayer(Context& context, int index, const DecoderConfig& c)
      : name_(layer_name(c, index)),
        scale_(c.residual_scale),
        input_norm_(context, name_ + ".input_layernorm", c.hidden, c.norm_epsilon),
        attention_(make_attention(context, c)),
        post_attention_norm_(context, name_ + ".post_attention_layernorm", c.hidden,
                             c.norm_epsilon),
        mlp_(make_mlp(context, c, c.has_experts(index))) {}

  /// With Rows::kOutput, only those rows go through the MLP. The others have written their KV by
  /// then.
  Value record(Recorder& r, Value x, Value angles, Rows rows) const {
    x = add(r, x, attention_, input_norm_.record(r, x), angles);
    if (rows == Rows::kOutput) x = r.record(op::SelectRows{}, {x});
    return add(r, x, mlp_, post_attention_norm_.record(r, x));
  }

 private:
  using AnyAttention = std::variant<Attention, LatentAttention>;
  using AnyMlp = std::variant<GatedMlp, MixtureOfExperts>;

  AnyAttention make_attention(Context& context, const DecoderConfig& c) const {
    const std::string name = name_ + ".self_attn";
    if (const auto* latent = std::get_if<LatentAttention::Config>(&c.attention))
      return LatentAttention(context, name, *latent);
    return Attention(context, name, std::get<Attention::Config>(c.attention));
  }

  AnyMlp make_mlp(Context& context, const DecoderConfig& c, bool has_experts) const {
    if (has_experts)
      return MixtureOfExperts(context, name_ + "." + c.experts.block_name, c.experts);
    return GatedMlp(context, name_ + ".mlp", c.hidden, c.mlp_width, c.mlp_bias);
  }

  Value add(Recorder& r, Value x, const auto& any_block, auto... inputs) const {
    const auto record = [&](const auto& block) { return block.record(r, inputs...); };
    return r.record(op::Add{}, {x, r.record(op::Scale{scale_}, {std::visit(record, any_block)})});
  }

  std::string name_;
  float scale_;
  RmsNorm input_norm_;
  AnyAttention attention_;
  RmsNorm post_attention_norm_;
  AnyMlp mlp_;
};

// What a model and its prediction layer have at their two ends.
class DecoderEnds : public Model {
 public:
  struct Names {
    std::string embedding;
    std::string norm;
    std::string head;
  };

  DecoderEnds(Context& context, const Names& names, const DecoderConfig& c, bool tied)
      : config_(c),
        vocabulary_(context, {names.embedding, names.head, c.vocab_size, c.hidden, tied}),
        norm_(context, names.norm, c.hidden, c.norm_epsilon) {}

  Value record_logits(Recorder& r, Value hidden) const override {
    return r.record(op::Scale{config_.logit_scale},
                    {vocabulary_.record_logits(r, norm_.record(r, hidden))});
  }

  Value record_draft_state(Recorder& r, Value hidden) const override {
    return norm_.record_in_float32(r, hidden);
  }

 protected:
  Value record_angles(Recorder& r) const { return r.record(config_.rope.angles); }

  Value record_embedding(Recorder& r) const {
    return r.record(op::Scale{config_.embedding_scale}, {vocabulary_.record_embedding(r)});
  }

 private:
  DecoderConfig config_;
  Vocabulary vocabulary_;
  RmsNorm norm_;
};

class Decoder : public DecoderEnds {
 public:
  Decoder(Context& context, const DecoderConfig& c)
      : DecoderEnds(context, {c.prefix + ".embed_tokens", c.prefix + ".norm", "lm_head"}, c,
                    c.tied) {
    if (c.takes_images) image_tokens_ = context.image_tokens();
    for (int i = 0; i < c.layers; ++i) layers_.emplace_back(context, i, c);
    for (int i = context.wants_drafts() ? 1 : 0; i < c.prediction_layers; ++i)
      context.table().ignore(layer_name(c, c.layers + i) + ".");
  }

  Value record_hidden(Recorder& r, Rows rows) const override {
    const Value angles = record_angles(r);
    Value x = record_embedding(r);
    if (image_tokens_) x = r.record(op::ReplaceRows{*image_tokens_}, {x});
    for (const DecoderLayer& layer : layers_)
      x = layer.record(r, x, angles, &layer == &layers_.back() ? rows : Rows::kAll);
    return x;
  }

 private:
  std::optional<Location> image_tokens_;
  std::vector<DecoderLayer> layers_;
};

// From a token and the state that predicted it, it predicts the token after.
class PredictionLayer : public DecoderEnds {
 public:
  PredictionLayer(Context& context, const std::string& name, const DecoderConfig& c,
                  Location states)
      : DecoderEnds(
            context,
            {name + ".embed_tokens", name + ".shared_head.norm", name + ".shared_head.head"}, c,
            false),
        states_(states),
        hidden_(c.hidden),
        embedding_norm_(context, name + ".enorm", c.hidden, c.norm_epsilon),
        state_norm_(context, name + ".hnorm", c.hidden, c.norm_epsilon),
        join_(context, name + ".eh_proj", 2 * hidden_, context.split(c.hidden), false),
        layer_(context, c.layers, c) {}

  Value record_hidden(Recorder& r, Rows rows) const override {
    const Value angles = record_angles(r);
    const Value token = embedding_norm_.record(r, record_embedding(r));
    const Value state = state_norm_.record(r, r.record(op::GatherRows{states_, hidden_}));
    return layer_.record(r, join_.record(r, r.record(op::Concat{}, {token, state})), angles, rows);
  }

 private:
  Location states_;
  int64_t hidden_;
  RmsNorm embedding_norm_;
  RmsNorm state_norm_;
  Linear join_;
  DecoderLayer layer_;
};

}  // namespace

ModelSpec make_spec(const DecoderConfig& c) {
  const auto lengthened = [&](double positions) {
    return static_cast<int>(std::clamp<double>(positions, c.max_positions, kPositionLimit));
  };
  ModelSpec spec{.vocab_size = c.vocab_size,
                 .hidden_size = c.hidden,
                 .positions = lengthened(c.rope.positions),
                 .max_positions = lengthened(std::max(c.rope.positions, c.rope.most_positions)),
                 .build = [c](Context& context) { return std::make_unique<Decoder>(context, c); }};
  spec.layers = c.layers;
  spec.experts_per_token = c.experts.route.top_k;
  for (int layer = 0; layer < c.layers; ++layer) {
    if (c.has_experts(layer)) spec.expert_layers.push_back(layer);
  }
  if (c.prediction_layers == 0) return spec;
  spec.drafter_has_experts = c.has_experts(c.layers);
  spec.build_drafter = [c](Context& context, Location states) {
    context.table().set_draft_prefix(layer_name(c, c.layers) + ".");
    return std::make_unique<PredictionLayer>(context, layer_name(c, c.layers), c, states);
  };
  return spec;
}

}  // namespace lockstep::models
