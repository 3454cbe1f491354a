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

// A NaN score may be passed over here, but it reaches the total.
HWY_INLINE float max_score(const float* scores, int visible, float earlier) {
  Vector best = splat(earlier);
  for_each_vector(std::max(visible, 0), [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    best = hn::Max(best, load(scores + i, count, -INFINITY));
  });
  return hn::GetLane(hn::MaxOfLanes(kFloats, best));
}

HWY_INLINE float weigh_row(float* scores, size_t visible, float max, float factor, Dtype dtype) {
  Vector total = splat(0);
  for (size_t i = 0; i < static_cast<size_t>(round_up(visible, kPanelWidth)); i += kLanes) {
    Vector e = exp_nonpositive((hn::LoadU(kFloats, scores + i) - splat(max)) * splat(factor));
    if (i + kLanes > visible)
      e = hn::IfThenElseZero(hn::FirstN(kFloats, std::max(visible, i) - i), e);
    total = total + e;
    if (dtype == Dtype::kBF16) {
      store(to_bfloat16_bits(e), reinterpret_cast<uint16_t*>(scores) + i, kLanes);
    } else {
      store(e, scores + i, kLanes);
    }
  }
  return sum_lanes(total);
}

// Each phase goes over all the rows, whose chains of latency then overlap.
inline void weigh_scores(Softmaxes& rows, float* scores, size_t stride, float factor, Dtype dtype) {
  for (int row = 0; row < rows.count; ++row) {
    const float max = max_score(scores + row * stride, rows.visible[row], rows.max[row]);
    rows.decay[row] = std::exchange(rows.max[row], max) - max;
  }
  exp_sum(rows.decay, rows.decay, 0, factor, rows.count);
  for (int row = 0; row < rows.count; ++row) {
    if (rows.visible[row] <= 0) continue;
    rows.total[row] =
        rows.total[row] * rows.decay[row] +
        weigh_row(scores + row * stride, rows.visible[row], rows.max[row], factor, dtype);
  }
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
