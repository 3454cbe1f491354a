#pragma once

#include "lockstep/options.h"
#include "models/model.h"

namespace lockstep::worker {

/// Samples in one launch of the head. It bounds the logits' memory, and is enough rows to hide the
/// reading of the head's weights behind arithmetic.
inline constexpr int kHeadRows = 64;

/// The dtype of matrices and KV. Throws InvalidArgument for a name that is not supported.
Dtype compute_dtype(const EngineOptions& options);

/// One tensor-parallel rank's share of a model, as two programs: the body, from tokens to hidden
/// states, and the head, from some of those to samples. Making one takes no platform memory.
class ModelShare {
 public:
  struct Memory {
    layers::Context::Memory layers;
    Location hidden;
    Location results;
    Location top_logprobs;
  };

  /// With the default `memory` the programs cannot run, but all sizes are right.
  ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int tp_rank,
             const Platform& platform, const Memory& memory = {});

  const weights::WeightTable& weights() const { return context_.table(); }
  size_t kv_block_bytes() const { return context_.kv_block_bytes(); }
  size_t hidden_bytes() const { return hidden_bytes_; }
  const Program& body() const { return body_; }
  const Program& head() const { return head_; }

 private:
  layers::Context context_;
  size_t hidden_bytes_;
  Program body_;
  Program head_;
};

}  // namespace lockstep::worker
