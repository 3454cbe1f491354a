#pragma once

#include "layers/dense.h"

namespace lockstep::layers {

/// Grouped-query attention with rotary positions. It is cut by query head, and a rank also holds
/// the KV heads that its query heads read, so neighbours may both hold one.
class Attention {
 public:
  struct Config {
    int64_t hidden = 0;
    int heads = 0;
    int kv_heads = 0;
    int head_dim = 0;
    float scale = 1;
    bool qkv_bias = false;
    bool output_bias = false;
    std::optional<float> qk_norm_epsilon;  ///< If set, each query and key head is normalised.
  };

  Attention(Context& context, const std::string& name, const Config& config);

  Value record(Recorder& r, Value x, Value angles) const;

 private:
  Split heads_;
  Split kv_heads_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  op::RotaryKvWrite write_;
  op::PagedAttention attention_;
};

}  // namespace lockstep::layers
