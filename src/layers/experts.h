#pragma once

#include "layers/dense.h"

namespace lockstep::layers {

/// A router, routed experts and perhaps shared ones. Every rank routes; the routed experts are
/// spread over all ranks of all replicas; the shared ones are one dense MLP.
class MixtureOfExperts {
 public:
  struct Config {
    std::string block_name = "mlp";
    std::string router_name = "gate";
    int64_t hidden = 0;
    int64_t width = 0;
    int experts = 0;
    std::optional<GatedMlp::Config> shared;
    bool gates_shared = false;     ///< By the sigmoid of the module shared_expert_gate.
    bool has_bias = false;         ///< On the router's logits, and on the routed experts' matrices.
    bool corrects_choice = false;  ///< With op::Route's bias.
    op::Route route;
    std::optional<op::Experts::Clamp> clamp;
  };

  MixtureOfExperts(Context& context, const std::string& name, const Config& config);

  Value record(Recorder& r, Value x) const;

 private:
  op::Linear router_;
  op::Route route_;
  op::Experts experts_;
  Dtype matrices_;
  std::optional<GatedMlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace lockstep::layers
