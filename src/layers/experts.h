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
    int shared_experts = 0;
    bool shared_bias = false;
    bool router_bias = false;
    op::Route route;
  };

  MixtureOfExperts(Context& context, const std::string& name, const Config& config);

  Value record(Recorder& r, Value x) const;

 private:
  op::Linear router_;
  op::Route route_;
  op::Experts experts_;
  Dtype matrices_;
  std::optional<GatedMlp> shared_;
};

}  // namespace lockstep::layers
