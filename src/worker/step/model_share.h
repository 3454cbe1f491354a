#pragma once

#include <functional>

#include "layers/handover.h"
#include "lockstep/options.h"
#include "models/model.h"
#include "worker/step/route_reader.h"

namespace lockstep::worker {

/// max_num_batched_tokens, or the platform's default for it.
inline int step_tokens(const EngineOptions& options, const PlatformTraits& traits) {
  return options.max_num_batched_tokens.value_or(traits.step_tokens);
}

/// The model itself, or the layer that makes its drafts.
enum class Role : uint8_t { kTarget, kDrafter };

/// One rank's share of a model, which records two programs for each role: the body, from tokens to
/// hidden states, and the head, from some of those to samples. A vision encoder has two more. In a
/// pipeline the body is that of the rank's stage. Only the first stage has the encoder, and only
/// the last the head. It takes no platform memory.
class ModelShare {
 public:
  struct Memory {
    layers::Context::Memory layers;
    Location hidden;
  };

  /// A tile at its three stages.
  struct EncoderMemory {
    Location pixels;
    Location patches;
    Location tokens;
    size_t bytes = 0;
  };

  /// Without `memory` the programs cannot run and the table lacks other ranks' tensors, but all
  /// sizes are right.
  ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int rank,
             const Platform& platform, const std::optional<Memory>& memory = {});

  weights::WeightTable& weights() { return context_.table(); }
  const weights::WeightTable& weights() const { return context_.table(); }
  const std::vector<layers::ExpertSlots>& expert_slots() const { return context_.expert_slots(); }
  layers::LoraSites& lora_sites() { return context_.lora_sites(); }
  int64_t slot_count() const { return context_.slot_count(); }
  const PerCache<size_t>& block_bytes() const { return context_.block_bytes(); }
  int window() const { return context_.window(); }
  Range layers() const { return context_.layers(); }
  bool is_first_stage() const { return context_.is_first_stage(); }
  bool is_last_stage() const { return context_.is_last_stage(); }
  /// Of the rows that it receives from a stage or sends to one, at the start of Memory::hidden.
  int64_t handover_width() const {
    return context_.stages() > 1 ? layers::Handover(context_, spec_.hidden_size).width() : 0;
  }
  int max_tokens() const { return max_tokens_; }
  size_t hidden_bytes() const { return rows_bytes() * roles().size() + routes_.bytes(); }
  const RouteReader& routes() const { return routes_; }
  size_t token_slots_bytes() const { return sizeof(TokenSlot) * token_slots_; }
  int vocab_size() const { return spec_.vocab_size; }
  /// The most samples in one launch of the head.
  int head_rows() const { return head_rows_; }

  std::vector<Role> roles() const;
  /// A drafter needs the hidden state of every row, and the last layer's routes need every row too,
  /// as does the next stage.
  models::Rows hidden_rows() const {
    const bool needs_all = drafter_ || routes_.is_enabled() || !is_last_stage();
    return needs_all ? models::Rows::kAll : models::Rows::kOutput;
  }

  Program record_body(Role role) const;
  Program record_head(Role role, const op::Sample& destination) const;
  /// A head that does something else with its logits.
  Program record_head(Role role, int max_rows,
                      const std::function<void(Recorder&, Value)>& use) const;

  /// Of one encoded tile, and of all the slots for them. 0 for a text model.
  size_t tile_bytes() const { return sizeof(float) * spec_.hidden_size * spec_.tile_tokens(); }
  size_t tile_slots_bytes() const { return takes_images() ? tile_bytes() * tile_slots_ : 0; }
  bool takes_images() const { return encoder_ != nullptr; }
  /// These are for a model that takes images.
  const models::VisionSpec& vision() const { return *spec_.vision; }
  EncoderMemory encoder_memory(Location start = {}) const;
  Program record_patches(const EncoderMemory& memory) const;
  Program record_tile_tokens(const EncoderMemory& memory) const;

 private:
  size_t rows_bytes() const { return sizeof(float) * spec_.hidden_size * max_tokens_; }
  Location draft_states() const { return hidden_ + rows_bytes(); }
  const models::Model& model(Role role) const {
    return role == Role::kTarget ? *target_ : *drafter_;
  }

  const models::ModelSpec& spec_;
  int max_tokens_;
  int head_rows_;
  int token_slots_;
  int tile_slots_;
  Location hidden_;
  layers::Context context_;
  std::unique_ptr<models::Model> target_;
  std::unique_ptr<models::Model> drafter_;
  std::unique_ptr<models::VisionEncoder> encoder_;
  RouteReader routes_;
};

}  // namespace lockstep::worker
