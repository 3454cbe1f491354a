#include "models/common/decoder.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "layers/handover.h"
#include "models/common/decoder_layer.h"
#include "tensor/half.h"

namespace lockstep::models {
namespace {

using namespace layers;

op::RotaryAngles angles_of(const Rope& rope, const Context& context) {
  const bool is_long = rope.long_angles && context.max_model_len().value_or(0) > rope.positions;
  return is_long ? *rope.long_angles : rope.angles;
}

float embedding_scale(const DecoderConfig& c, const Context& context) {
  const bool rounds = c.rounds_embedding_scale && context.compute_dtype() == Dtype::kBF16;
  return rounds ? static_cast<float>(BFloat16(c.embedding_scale)) : c.embedding_scale;
}

// A step of decoding takes as long as the weights that it reads. The head counts with the last
// layer, and the embedding not at all, since few of its rows are read.
std::vector<int64_t> layer_costs(const Context& context, const DecoderConfig& c) {
  std::vector<int64_t> costs(c.layers);
  if (context.stages() == 1) return costs;
  std::map<std::pair<LayerType, bool>, int64_t> of_kinds;
  for (int i = 0; i < c.layers; ++i) {
    int64_t& cost = of_kinds[{c.type_of(i), c.has_experts(i)}];
    if (cost == 0) cost = context.weigh([&](Context& alone) { DecoderLayer(alone, i, c); });
    costs[i] = cost;
  }
  costs.back() += context.weigh([&](Context& alone) {
    alone.matrix("lm_head.weight", c.vocab_size, c.hidden, alone.split(c.vocab_size).own);
  });
  return costs;
}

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
        angles_(angles_of(c.rope, context)),
        embedding_scale_(embedding_scale(c, context)),
        vocabulary_(context, {names.embedding, names.head, c.vocab_size, c.hidden, tied}),
        norm_(context, names.norm, c.hidden, c.norm) {
    if (c.sliding_rope) sliding_angles_ = angles_of(*c.sliding_rope, context);
  }

  Value record_logits(Recorder& r, Value hidden) const override {
    const Value logits = r.record(op::Scale{config_.logit_scale},
                                  {vocabulary_.record_logits(r, norm_.record(r, hidden))});
    return config_.logit_cap > 0 ? r.record(op::SoftCap{config_.logit_cap}, {logits}) : logits;
  }

  Value record_draft_state(Recorder& r, Value hidden) const override {
    return norm_.record_in_float32(r, hidden);
  }

 protected:
  Angles record_angles(Recorder& r) const {
    const Value full = r.record(angles_);
    return {full, sliding_angles_ ? r.record(*sliding_angles_) : full};
  }

  Value record_embedding(Recorder& r) const {
    return r.record(op::Scale{embedding_scale_}, {vocabulary_.record_embedding(r)});
  }

 private:
  DecoderConfig config_;
  op::RotaryAngles angles_;
  std::optional<op::RotaryAngles> sliding_angles_;
  float embedding_scale_;
  Vocabulary vocabulary_;
  RmsNorm norm_;
};

class Decoder : public DecoderEnds {
 public:
  Decoder(Context& context, const DecoderConfig& c)
      : DecoderEnds(context, {c.prefix + ".embed_tokens", c.prefix + ".norm", "lm_head"}, c,
                    c.tied),
        is_first_(context.is_first_stage()),
        is_last_(context.is_last_stage()),
        handover_(context, c.hidden) {
    if (c.takes_images && is_first_) image_tokens_ = context.image_tokens();
    const Range own = context.divide_layers(layer_costs(context, c));
    for (int i = 0; i < c.layers; ++i) {
      if (own.begin <= i && i < own.end) {
        layers_.emplace_back(context, i, c);
      } else {
        context.declare_elsewhere([&](Context& other) { DecoderLayer(other, i, c); });
      }
    }
    for (int i = context.wants_drafts() ? 1 : 0; i < c.prediction_layers; ++i)
      context.table().ignore(layer_name(c, c.layers + i) + ".");
  }

  Value record_hidden(Recorder& r, Rows rows) const override {
    const Angles angles = record_angles(r);
    Value x = is_first_ ? record_embedding(r) : handover_.record_received(r);
    if (image_tokens_) x = r.record(op::ReplaceRows{*image_tokens_}, {x});
    for (const DecoderLayer& layer : layers_)
      x = layer.record(r, x, angles, &layer == &layers_.back() ? rows : Rows::kAll);
    return is_last_ ? x : handover_.record_share(r, x);
  }

 private:
  bool is_first_;
  bool is_last_;
  Handover handover_;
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
        embedding_norm_(context, name + ".enorm", c.hidden, c.norm),
        state_norm_(context, name + ".hnorm", c.hidden, c.norm),
        join_(context, name + ".eh_proj", 2 * hidden_, context.split(c.hidden), false),
        layer_(context, c.layers, c) {}

  Value record_hidden(Recorder& r, Rows rows) const override {
    const Angles angles = record_angles(r);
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
  spec.is_recurrent = std::ranges::count(c.layer_types, LayerType::kLinear) > 0;
  spec.has_long_rope = c.rope.long_angles.has_value();
  if (spec.has_long_rope)
    spec.positions = static_cast<int>(std::min<double>(c.rope.positions, c.max_positions));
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
