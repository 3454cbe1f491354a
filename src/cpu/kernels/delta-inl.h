// The gated delta rule. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

// A value lies on a lane, so each sum over the key is one chain of additions.
inline void delta_step(const DeltaStep& step) {
  constexpr size_t kVectors = kPanelWidth / kLanes;
  const Vector decay = splat(step.decay);
  Vector sums[kVectors];
  Vector change[kVectors];
  for (Vector& sum : sums) sum = splat(0);
  for (size_t k = 0; k < step.key_dim; ++k) {
    const float* line = step.state + k * kPanelWidth;
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i)
      sums[i] = hn::MulAdd(load(line + i * kLanes, kLanes), splat(step.key[k]), sums[i]);
  }
  for (size_t i = 0; i < kVectors; ++i) {
    change[i] = (load(step.values + i * kLanes, kLanes) - sums[i] * decay) * splat(step.beta);
    sums[i] = splat(0);
  }
  for (size_t k = 0; k < step.key_dim; ++k) {
    float* const line = step.state + k * kPanelWidth;
    const Vector key = splat(step.key[k]);
    const Vector query = splat(step.query[k]);
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      const Vector next = hn::MulAdd(key, change[i], load(line + i * kLanes, kLanes) * decay);
      store(next, line + i * kLanes, kLanes);
      sums[i] = hn::MulAdd(next, query, sums[i]);
    }
  }
  for (size_t i = 0; i < kVectors; ++i) store(sums[i], step.values + i * kLanes, kLanes);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
