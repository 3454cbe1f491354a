// Kernels over scores and logits. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

inline float max(const float* x, size_t n) {
  Vector best = splat(-INFINITY);
  auto unordered = hn::FirstN(kFloats, 0);
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector v = load(x + i, count, -INFINITY);
    best = hn::Max(best, v);
    unordered = hn::Or(unordered, hn::IsNaN(v));
  });
  return hn::AllFalse(kFloats, unordered) ? hn::GetLane(hn::MaxOfLanes(kFloats, best)) : NAN;
}

inline float exp_sum(float* out, const float* x, float shift, float factor, size_t n) {
  Vector total = splat(0);
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector v = load(x + i, count, -INFINITY);
    const Vector e = exp_nonpositive((v - splat(shift)) * splat(factor));
    total = total + e;
    store(e, out + i, count);
  });
  return sum_lanes(total);
}

inline Tally tally(const float* x, float pivot, size_t n) {
  // Short runs keep the rounding of a float sum from growing with the vocabulary.
  constexpr size_t kRun = 2048;
  Tally result;
  for (size_t start = 0; start < n; start += kRun) {
    Vector total = splat(0);
    for_each_vector(std::min(kRun, n - start), [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
      const Vector v = load(x + start + i, count, NAN);
      result.above += hn::CountTrue(kFloats, v > splat(pivot));
      result.equal += hn::CountTrue(kFloats, v == splat(pivot));
      total = total + hn::IfThenElseZero(v > splat(pivot), v);
    });
    result.sum_above += sum_lanes(total);
  }
  return result;
}

inline size_t keep_side(float* out, const float* x, float pivot, bool above, size_t n) {
  const Vector sign = splat(above ? 1 : -1);
  const Vector bound = splat(pivot) * sign;
  size_t kept = 0;
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector v = load(x + i, count, NAN);
    const auto wanted = v * sign > bound;
    // Not CompressStore: AVX-512's compress to memory is microcoded on AMD.
    hn::StoreU(hn::Compress(v, wanted), kFloats, out + kept);
    kept += hn::CountTrue(kFloats, wanted);
  });
  return kept;
}

inline size_t find_at_least(const float* x, float threshold, size_t n) {
  for (size_t i = 0; i < n; i += kLanes) {
    const Vector v = load(x + i, std::min(kLanes, n - i), NAN);
    const intptr_t lane = hn::FindFirstTrue(kFloats, v >= splat(threshold));
    if (lane >= 0) return i + lane;
  }
  return n;
}

inline void replace_below(float* x, float threshold, float replacement, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector v = load(x + i, count);
    store(hn::IfThenElse(v < splat(threshold), splat(replacement), v), x + i, count);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
