#include "layers/dense.h"

namespace lockstep::layers {
namespace {

op::Linear with_adapters(op::Linear linear, const LoraSite::Part* site) {
  if (site != nullptr) linear.adapters = site->adapters;
  return linear;
}

// The gate is half 0, and up is half 1.
Linear declare_half(Context& context, const std::string& mlp, const GatedMlp::Config& c, int half) {
  const Split outputs = context.split(c.width);
  if (c.gate_up_name.empty())
    return {context, mlp + (half == 0 ? ".gate_proj" : ".up_proj"), c.hidden, outputs, c.has_bias};
  return {context,    mlp + "." + c.gate_up_name,
          c.hidden,   outputs,
          c.has_bias, Linear::Stacked{half * c.width, 2 * c.width}};
}

}  // namespace

RmsNorm::RmsNorm(Context& context, const std::string& name, int64_t width, const Config& config)
    : op_{.scale = context.vector(name + ".weight", width, {0, width}),
          .epsilon = config.epsilon,
          .offset = config.offset} {}

Linear::Linear(Context& context, const std::string& name, int64_t inputs, Split outputs,
               bool has_bias, std::optional<Stacked> stacked)
    : outputs_(std::move(outputs)) {
  const auto [first, total] = stacked.value_or(Stacked{0, outputs_.total});
  const Range rows = outputs_.own.shifted(first);
  op_.matrix = context.matrix(name + ".weight", total, inputs, rows);
  if (has_bias) op_.bias = context.vector(name + ".bias", total, rows);
  lora_ = context.add_lora_site(name, inputs, total, rows);
}

Value Linear::record_share(Recorder& r, Value x) const {
  return r.linear(x, with_adapters(op_, lora_));
}

GatedMlp::GatedMlp(Context& context, const std::string& parent, const Config& c)
    : gate_(declare_half(context, parent + "." + c.name, c, 0)),
      up_(declare_half(context, parent + "." + c.name, c, 1)),
      down_(context, parent + "." + c.name + "." + c.down_name, c.width, context.split(c.hidden),
            c.has_bias),
      is_gelu_(c.is_gelu) {}

Value GatedMlp::record(Recorder& r, Value x) const {
  const Value gate = gate_.record_share(r, x);
  const Value up = up_.record_share(r, x);
  const Operation activation = is_gelu_ ? Operation(op::GatedGelu{}) : op::GatedSilu{};
  return down_.record(r, up_.gather(r, r.record(activation, {gate, up})));
}

Vocabulary::Vocabulary(Context& context, const Config& config)
    : tokens_(context.split(config.size)), token_slots_(context.token_slots()) {
  const auto own_if = [&](bool is_held) { return is_held ? tokens_.own : Range(); };
  const bool has_head = context.is_last_stage();
  const auto declare = [&](const std::string& name, bool is_held) {
    return context.matrix(name + ".weight", config.size, config.hidden, own_if(is_held));
  };
  embedding_ =
      declare(config.embedding_name, context.is_first_stage() || (config.tied && has_head));
  head_ = config.tied ? embedding_ : declare(config.head_name, has_head);
  if (config.tied)
    context.table().tie(config.head_name + ".weight", config.embedding_name + ".weight");
  lora_ = context.add_lora_site(config.head_name, config.hidden, config.size, own_if(has_head));
}

Value Vocabulary::record_embedding(Recorder& r) const {
  return r.record(op::AllReduce{},
                  {r.record(op::Embed{embedding_, tokens_.own.begin, token_slots_})});
}

Value Vocabulary::record_logits(Recorder& r, Value x) const {
  return r.record(op::AllToAll{tokens_.widths}, {r.linear(x, with_adapters({head_}, lora_))});
}

}  // namespace lockstep::layers
