#include "layers/experts.h"

#include "weights/table/fused_experts.h"

namespace lockstep::layers {
namespace {

op::Experts::Slot declare_expert(Context& context, const std::string& block, int expert,
                                 const Split& inner, const Split& outer) {
  const auto matrix = [&](std::string_view name, const Split& outputs, int64_t inputs) {
    return context.matrix(weights::expert_name(block, expert, name), outputs.total, inputs,
                          outputs.own);
  };
  const auto [gate, up, down] = weights::kExpertMatrices;
  return {matrix(gate, inner, outer.total), matrix(up, inner, outer.total),
          matrix(down, outer, inner.total)};
}

op::Experts declare_experts(Context& context, const std::string& block,
                            const MixtureOfExperts::Config& config) {
  const Split inner = context.split_expert(config.width);
  const Split outer = context.split_expert(config.hidden);
  ExpertSlots& layer = context.add_expert_slots(block, config.experts);
  op::Experts experts{.experts = config.experts,
                      .slot_counts = layer.slots.widths,
                      .inner_widths = inner.widths,
                      .outer_widths = outer.widths,
                      .rank = context.rank(),
                      .placement = layer.placement,
                      .load = layer.load};
  for (int64_t slot = layer.slots.own.begin; slot < layer.slots.own.end; ++slot) {
    const size_t before = context.table().bytes();
    experts.slots.push_back(
        declare_expert(context, block, layer.first_expert_in(slot), inner, outer));
    layer.slot_bytes = context.table().bytes() - before;
  }
  // Empty parts, so that the table knows the experts of other ranks too.
  for (int expert = 0; expert < config.experts; ++expert)
    declare_expert(context, block, expert, {inner.total}, {outer.total});
  return experts;
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(Context& context, const std::string& name, const Config& config)
    : router_{context.matrix(name + "." + config.router_name + ".weight", config.experts,
                             config.hidden, {0, config.experts})},
      route_(config.route),
      experts_(declare_experts(context, name, config)),
      matrices_(context.table().weight(context.expert_slots().back().first_part).dtype) {
  if (config.router_bias) {
    route_.bias = context.vector(name + "." + config.router_name + ".e_score_correction_bias",
                                 config.experts, {0, config.experts});
  }
  if (config.shared_experts > 0) {
    shared_.emplace(context, name + ".shared_experts", config.hidden,
                    config.width * config.shared_experts, config.shared_bias);
  }
}

Value MixtureOfExperts::record(Recorder& r, Value x) const {
  const Value routes = r.record(route_, {r.linear(x, router_)});
  const Value routed =
      r.record(op::JoinRows{}, {r.record(experts_, {r.operand(x, matrices_), routes})});
  return shared_ ? r.record(op::Add{}, {routed, shared_->record(r, x)}) : routed;
}

}  // namespace lockstep::layers
