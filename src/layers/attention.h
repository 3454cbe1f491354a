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
    std::optional<RmsNorm::Config> qk_norm;  ///< Of each query and key head,
    bool norms_all_heads = false;            ///< or of all heads together.
    int window = 0;                          ///< See KvCache.
    float soft_cap = 0;                      ///< See op::PagedAttention.
    bool has_sinks = false;
    bool stacks_qkv = false;  ///< One module, qkv_proj, holds the three matrices.
    /// q_proj has a gate after each head's query, whose sigmoid multiplies that head's output.
    bool has_gate = false;
  };

  Attention(Context& context, const std::string& name, const Config& config);

  /// Without angles, nothing is rotated.
  Value record(Recorder& r, Value x, std::optional<Value> angles) const;

 private:
  struct WholeNorms {
    RmsNorm query;
    RmsNorm key;
  };

  Value own_heads(Recorder& r, Value all, const Split& heads) const;

  Config config_;
  Split heads_;
  Split kv_heads_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  std::optional<WholeNorms> whole_norms_;
  op::RotaryKvWrite write_;
  op::PagedAttention attention_;
};

}  // namespace lockstep::layers
