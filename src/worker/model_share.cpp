#include "worker/model_share.h"

namespace lockstep::worker {

ModelShare::ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int rank,
                       const Platform& platform, const Memory& memory)
    : spec_(spec),
      max_tokens_(options.max_num_batched_tokens),
      hidden_(memory.hidden),
      context_(platform, options, rank, memory.layers),
      target_(spec.build(context_)),
      drafter_(context_.wants_drafts() ? spec.build_drafter(context_, draft_states()) : nullptr) {}

std::vector<Role> ModelShare::roles() const {
  if (drafter_) return {Role::kTarget, Role::kDrafter};
  return {Role::kTarget};
}

Program ModelShare::record_body(Role role) const {
  Recorder r = context_.recorder(max_tokens_);
  const Value hidden = model(role).record_hidden(r, hidden_rows());
  r.store_rows(hidden, hidden_);
  if (drafter_) r.store_rows(model(role).record_draft_state(r, hidden), draft_states());
  return std::move(r).finish();
}

Program ModelShare::record_head(Role role, const op::Sample& destination) const {
  return record_head(role, kHeadRows,
                     [&](Recorder& r, Value logits) { r.sample({logits}, destination); });
}

Program ModelShare::record_head(Role role, int max_rows,
                                const std::function<void(Recorder&, Value)>& use) const {
  Recorder r = context_.recorder(max_rows);
  use(r, model(role).record_logits(r, r.gather_rows(hidden_, spec_.hidden_size)));
  return std::move(r).finish();
}

}  // namespace lockstep::worker
