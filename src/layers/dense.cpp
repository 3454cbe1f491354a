#include "layers/dense.h"

namespace lockstep::layers {
namespace {

op::Linear with_adapters(op::Linear linear, const LoraSite* site) {
  if (site != nullptr) linear.adapters = site->adapters;
  return linear;
}

}  // namespace

RmsNorm::RmsNorm(Context& context, const std::string& name, int64_t width, float epsilon)
    : op_{context.vector(name + ".weight", width, {0, width}), epsilon} {}

Linear::Linear(Context& context, const std::string& name, int64_t inputs, Split outputs,
               bool has_bias)
    : outputs_(std::move(outputs)),
      op_{context.matrix(name + ".weight", outputs_.total, inputs, outputs_.own)},
      lora_(context.add_lora_site(name, inputs, outputs_)) {
  if (has_bias) op_.bias = context.vector(name + ".bias", outputs_.total, outputs_.own);
}

Value Linear::record_share(Recorder& r, Value x) const {
  return r.linear(x, with_adapters(op_, lora_));
}

GatedMlp::GatedMlp(Context& context, const std::string& name, int64_t hidden, int64_t width,
                   bool has_bias)
    : gate_(context, name + ".gate_proj", hidden, context.split(width), has_bias),
      up_(context, name + ".up_proj", hidden, context.split(width), has_bias),
      down_(context, name + ".down_proj", width, context.split(hidden), has_bias) {}

Value GatedMlp::record(Recorder& r, Value x) const {
  const Value gate = gate_.record_share(r, x);
  const Value up = up_.record_share(r, x);
  return down_.record(r, up_.gather(r, r.record(op::GatedSilu{}, {gate, up})));
}

Vocabulary::Vocabulary(Context& context, const Config& config)
    : tokens_(context.split(config.size)),
      embedding_(context.matrix(config.embedding_name + ".weight", config.size, config.hidden,
                                tokens_.own)),
      head_(embedding_),
      token_slots_(context.token_slots()),
      lora_(context.add_lora_site(config.head_name, config.hidden, tokens_)) {
  if (config.tied) {
    context.table().tie(config.head_name + ".weight", config.embedding_name + ".weight");
  } else {
    head_ = context.matrix(config.head_name + ".weight", config.size, config.hidden, tokens_.own);
  }
}

Value Vocabulary::record_embedding(Recorder& r) const {
  return r.record(op::AllReduce{},
                  {r.record(op::Embed{embedding_, tokens_.own.begin, token_slots_})});
}

Value Vocabulary::record_logits(Recorder& r, Value x) const {
  return r.record(op::AllToAll{tokens_.widths}, {r.linear(x, with_adapters({head_}, lora_))});
}

}  // namespace lockstep::layers
