#include "layers/experts.h"

#include "weights/table/fused_experts.h"

namespace lockstep::layers {
namespace {

op::Experts::Slot declare_expert(Context& context, const ExpertSlots& layer, int expert,
                                 const Split& inner, const Split& outer) {
  const std::vector<std::string> names =
      weights::expert_tensors(layer.block, expert, layer.has_bias);
  op::Experts::Slot slot{context.matrix(names[0], inner.total, outer.total, inner.own),
                         context.matrix(names[1], inner.total, outer.total, inner.own),
                         context.matrix(names[2], outer.total, inner.total, outer.own)};
  if (!layer.has_bias) return slot;
  slot.gate_bias = context.vector(names[3], inner.total, inner.own);
  slot.up_bias = context.vector(names[4], inner.total, inner.own);
  slot.down_bias = context.vector(names[5], outer.total, outer.own);
  return slot;
}

op::Experts declare_experts(Context& context, const std::string& block,
                            const MixtureOfExperts::Config& config) {
  const Split inner = context.split_expert(config.width);
  const Split outer = context.split_expert(config.hidden);
  ExpertSlots& layer = context.add_expert_slots(block, config.experts, config.has_bias);
  op::Experts experts{.experts = config.experts,
                      .slot_counts = layer.slots.widths,
                      .inner_widths = inner.widths,
                      .outer_widths = outer.widths,
                      .rank = context.expert_rank(),
                      .placement = layer.placement,
                      .load = layer.load,
                      .clamp = config.clamp};
  for (int64_t slot = layer.slots.own.begin; slot < layer.slots.own.end; ++slot) {
    const size_t before = context.table().bytes();
    experts.slots.push_back(
        declare_expert(context, layer, layer.first_expert_in(slot), inner, outer));
    layer.slot_bytes = context.table().bytes() - before;
  }
  // Empty parts, so that the table knows the experts of other ranks too.
  const int listed = context.lists_all_tensors() ? config.experts : 1;
  for (int expert = 0; expert < listed; ++expert)
    declare_expert(context, layer, expert, {inner.total}, {outer.total});
  return experts;
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(Context& context, const std::string& name, const Config& config)
    : router_{context.matrix(name + "." + config.router_name + ".weight", config.experts,
                             config.hidden, {0, config.experts})},
      route_(config.route),
      experts_(declare_experts(context, name, config)),
      matrices_(context.table().weight(context.expert_slots().back().first_part).dtype) {
  const auto of_router = [&](const char* tensor) {
    return context.vector(name + "." + config.router_name + tensor, config.experts,
                          {0, config.experts});
  };
  if (config.has_bias) router_.bias = of_router(".bias");
  if (config.corrects_choice) route_.bias = of_router(".e_score_correction_bias");
  if (config.shared) shared_.emplace(context, name, *config.shared);
  if (config.gates_shared)
    shared_gate_.emplace(context, name + ".shared_expert_gate", config.hidden, Split::whole(1),
                         false);
}

Value MixtureOfExperts::record(Recorder& r, Value x) const {
  const Value routes = r.record(route_, {r.linear(x, router_)});
  const Value routed =
      r.record(op::JoinRows{}, {r.record(experts_, {r.operand(x, matrices_), routes})});
  if (!shared_) return routed;
  Value shared = shared_->record(r, x);
  if (shared_gate_)
    shared = r.record(op::SigmoidGate{}, {shared_gate_->record_share(r, x), shared});
  return r.record(op::Add{}, {routed, shared});
}

}  // namespace lockstep::layers
