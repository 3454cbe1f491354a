#pragma once

#include "layers/dense.h"

namespace lockstep::layers {

/// DeepSeek's multi-head latent attention. It is cut by head, and every rank that has a head caches
/// the whole latent.
class LatentAttention {
 public:
  struct Config {
    int64_t hidden = 0;
    int heads = 0;
    std::optional<int> query_rank;  ///< If set, the queries come through a latent of their own.
    int latent_dim = 0;
    int plain_dim = 0;  ///< These two make a head of the queries and keys.
    int rotary_dim = 0;
    int value_dim = 0;
    bool has_bias = false;
    bool rotates_neighbours = true;
    float scale = 1;
  };

  LatentAttention(Context& context, const std::string& name, const Config& config);

  Value record(Recorder& r, Value x, Value angles) const;

 private:
  struct Compression {
    Linear down;
    RmsNorm norm;
  };

  Split heads_;
  Split values_;
  std::optional<Compression> query_compression_;
  Linear query_;
  Linear latent_;
  Linear output_;
  op::LatentAttention attention_;
};

}  // namespace lockstep::layers
