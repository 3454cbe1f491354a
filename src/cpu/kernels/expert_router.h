#pragma once

#include "cpu/kernels/kernel_set.h"
#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

/// op::Route, a row at a time. Even NaN logits give valid experts, with NaN weights.
class ExpertRouter {
 public:
  static size_t scratch_floats(int64_t experts) { return 4 * experts; }

  ExpertRouter(const KernelSet& kernels, const op::Route& route, const float* bias, int64_t experts)
      : kernels_(kernels), route_(route), bias_(bias), experts_(experts) {}

  void route(const float* logits, float* out, float* scratch) const;

 private:
  void score(const float* logits, float* scores) const;
  void drop_groups(float* merits, float* scratch) const;

  const KernelSet& kernels_;
  op::Route route_;
  const float* bias_;
  size_t experts_;
};

}  // namespace lockstep::cpu
