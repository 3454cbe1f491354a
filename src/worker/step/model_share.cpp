#include "worker/step/model_share.h"

#include <algorithm>

#include "sched/image_tile_pool.h"

namespace lockstep::worker {
namespace {

std::unique_ptr<models::VisionEncoder> build_encoder(const models::ModelSpec& spec,
                                                     layers::Context& context) {
  if (!spec.vision) return nullptr;
  if (context.is_first_stage()) return spec.build_encoder(context);
  context.declare_elsewhere(spec.build_encoder);
  return nullptr;
}

}  // namespace

ModelShare::ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int rank,
                       const Platform& platform, const std::optional<Memory>& memory)
    : spec_(spec),
      max_tokens_(step_tokens(options, platform.traits())),
      // A step has a sample for each row at most, and one for each sequence that forks.
      head_rows_(std::min(platform.traits().head_rows, max_tokens_ + options.max_num_seqs)),
      token_slots_(platform.traits().runs_ahead ? options.max_num_seqs : 0),
      tile_slots_(
          sched::ImageTilePool::slots_for(spec.tile_tokens(), max_tokens_, options.max_num_seqs)),
      hidden_(memory.value_or(Memory()).hidden),
      context_(platform, spec.resolved(options), rank, memory.value_or(Memory()).layers,
               models::name_rules(spec.expert_layout), spec.precision(options),
               memory ? layers::Context::Listing::kAll : layers::Context::Listing::kOwn),
      target_(spec.build(context_)),
      drafter_(context_.wants_drafts() ? spec.build_drafter(context_, draft_states()) : nullptr),
      encoder_(build_encoder(spec, context_)),
      routes_(spec, options.enable_return_routed_experts, context_.layers(), max_tokens_,
              hidden_ + rows_bytes() * roles().size()) {}

std::vector<Role> ModelShare::roles() const {
  if (drafter_) return {Role::kTarget, Role::kDrafter};
  return {Role::kTarget};
}

Program ModelShare::record_body(Role role) const {
  Recorder r = context_.recorder(max_tokens_);
  const Value hidden = model(role).record_hidden(r, hidden_rows());
  r.record(op::StoreRows{hidden_}, {hidden});
  if (drafter_)
    r.record(op::StoreRows{draft_states()}, {model(role).record_draft_state(r, hidden)});
  Program body = std::move(r).finish();
  if (role == Role::kTarget) routes_.keep_routes(body);
  return body;
}

Program ModelShare::record_head(Role role, const op::Sample& destination) const {
  return record_head(role, head_rows_, [&](Recorder& r, Value logits) {
    const std::optional<Location> slots = context_.token_slots();
    const Value own =
        r.record(op::Sample{destination.results, destination.logprobs, slots}, {logits});
    // The ranks share the draws, but each needs every token for the next step.
    if (slots) r.record(op::KeepTokens{*slots}, {r.record(op::JoinRows{}, {own})});
  });
}

Program ModelShare::record_head(Role role, int max_rows,
                                const std::function<void(Recorder&, Value)>& use) const {
  Recorder r = context_.recorder(max_rows);
  use(r, model(role).record_logits(r, r.record(op::GatherRows{hidden_, spec_.hidden_size})));
  return std::move(r).finish();
}

ModelShare::EncoderMemory ModelShare::encoder_memory(Location start) const {
  const size_t pixels = sizeof(float) * vision().patches() * vision().patch_width();
  const size_t patches = sizeof(float) * vision().patches() * vision().hidden;
  return {start, start + pixels, start + pixels + patches, pixels + patches + tile_bytes()};
}

Program ModelShare::record_patches(const EncoderMemory& memory) const {
  Recorder r = context_.recorder(vision().patches());
  const Value pixels = r.record(op::GatherRows{memory.pixels, vision().patch_width()});
  r.record(op::StoreRows{memory.patches}, {encoder_->record_patches(r, pixels)});
  return std::move(r).finish();
}

Program ModelShare::record_tile_tokens(const EncoderMemory& memory) const {
  Recorder r = context_.recorder(vision().tokens());
  const Value merged = r.record(op::GatherRows{memory.patches, vision().merged_width()});
  r.record(op::StoreRows{memory.tokens}, {encoder_->record_tokens(r, merged)});
  return std::move(r).finish();
}

}  // namespace lockstep::worker
