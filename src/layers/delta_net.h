#pragma once

#include "layers/dense.h"

namespace lockstep::layers {

/// Qwen's gated delta net: linear attention, which keeps a state of fixed size in place of keys and
/// values. It is cut by key head, and a rank holds the value heads that its key heads serve.
class GatedDeltaNet {
 public:
  struct Config {
    int64_t hidden = 0;
    int key_heads = 0;
    int value_heads = 0;
    int key_dim = 0;
    int value_dim = 0;
    int taps = 0;
    float norm_epsilon = 0;
    /// Whether the projections are in_proj_qkvz and in_proj_ba, whose rows go key head by key head.
    /// Otherwise they are in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
    bool groups_by_head = false;
  };

  GatedDeltaNet(Context& context, const std::string& name, const Config& config);

  Value record(Recorder& r, Value x) const;

 private:
  /// z gates the output. The others are the inputs of op::DeltaRule.
  struct Projected {
    Value q, k, v, z, b, a;
  };

  void declare_projections(Context& context, const std::string& name);
  void declare_convolution(Context& context, const std::string& name);
  Projected project(Recorder& r, Value x) const;

  Config config_;
  int64_t group_size_;
  Split key_heads_;
  Split value_heads_;
  Split keys_;
  Split values_;
  std::vector<Linear> projections_;
  op::CausalConvolution convolution_;
  op::DeltaRule rule_;
  RmsNorm norm_;
  Linear output_;
};

}  // namespace lockstep::layers
