#pragma once

#include <functional>

#include "lockstep/options.h"
#include "models/model.h"

namespace lockstep::worker {

/// Samples in one launch of the head. It bounds the logits' memory, and is enough rows to hide the
/// reading of the head's weights behind arithmetic.
inline constexpr int kHeadRows = 64;

/// One tensor-parallel rank's share of a model, which records two programs: the body, from tokens
/// to hidden states, and the head, from some of those to samples. It takes no platform memory.
class ModelShare {
 public:
  struct Memory {
    layers::Context::Memory layers;
    Location hidden;
  };

  /// With the default `memory` the programs cannot run, but all sizes are right.
  ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int tp_rank,
             const Platform& platform, const Memory& memory = {});

  const weights::WeightTable& weights() const { return context_.table(); }
  size_t kv_block_bytes() const { return context_.kv_block_bytes(); }
  size_t hidden_bytes() const { return sizeof(float) * spec_.hidden_size * max_tokens_; }
  int vocab_size() const { return spec_.vocab_size; }

  Program record_body() const;
  Program record_head(const op::Sample& destination) const;
  /// A head that does something else with its logits.
  Program record_head(int max_rows, const std::function<void(Recorder&, Value)>& use) const;

 private:
  const models::ModelSpec& spec_;
  int max_tokens_;
  Location hidden_;
  layers::Context context_;
  std::unique_ptr<models::Model> model_;
};

}  // namespace lockstep::worker
