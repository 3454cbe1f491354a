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
HWY_INLINE float max_score(const float* scores, size_t visible, float earlier) {
  Vector best = splat(earlier);
  size_t first = 0;
  for (; first + 4 * kLanes <= visible; first += 4 * kLanes) {
    const auto at = [&](size_t i)
                        LOCKSTEP_LOOP_BODY { return load(scores + first + i * kLanes, kLanes); };
    best = hn::Max(best, hn::Max(hn::Max(at(0), at(1)), hn::Max(at(2), at(3))));
  }
  for_each_vector(visible - first, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    best = hn::Max(best, load(scores + first + i, count, -INFINITY));
  });
  return hn::GetLane(hn::MaxOfLanes(kFloats, best));
}

// Weights need neither a NaN's payload nor ties to even, which makes their rounding one addition.
HWY_INLINE void store_weights(Vector first, Vector second, uint16_t* out) {
  const hn::ScalableTag<uint16_t> halves;
  const auto half_up = hn::Set(kWords, 0x8000);
  const auto low = hn::BitCast(halves, hn::BitCast(kWords, first) + half_up);
  const auto high = hn::BitCast(halves, hn::BitCast(kWords, second) + half_up);
  hn::StoreU(hn::ConcatOdd(halves, high, low), halves, out);
}

HWY_INLINE void store_weights(Vector first, Vector second, float* out) {
  store(first, out, kLanes);
  store(second, out + kLanes, kLanes);
}

// The weights of that many vectors of scores, of which only the first `visible` scores count.
template <size_t kCount, typename Weight>
HWY_INLINE void weigh_vectors(const float* scores, size_t visible, float max, float factor,
                              Weight* out, Vector& total) {
  Vector x[kCount];
  unrolled<kCount>([&](size_t i) LOCKSTEP_LOOP_BODY {
    x[i] = (hn::LoadU(kFloats, scores + i * kLanes) - splat(max)) * splat(factor);
  });
  exp_nonpositive(x);
  if (visible < kCount * kLanes) {
    unrolled<kCount>([&](size_t i) LOCKSTEP_LOOP_BODY {
      const size_t seen = std::min(visible - std::min(visible, i * kLanes), kLanes);
      x[i] = hn::IfThenElseZero(hn::FirstN(kFloats, seen), x[i]);
    });
  }
  unrolled<kCount / 2>([&](size_t i) LOCKSTEP_LOOP_BODY {
    total = total + (x[2 * i] + x[2 * i + 1]);
    store_weights(x[2 * i], x[2 * i + 1], out + 2 * i * kLanes);
  });
}

template <typename Weight>
HWY_INLINE float weigh_row(float* scores, size_t visible, float max, float factor) {
  auto* const weights = reinterpret_cast<Weight*>(scores);
  const auto end = static_cast<size_t>(round_up(visible, kPanelWidth));
  Vector total = splat(0);
  size_t i = 0;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes)
    weigh_vectors<4>(scores + i, visible - std::min(visible, i), max, factor, weights + i, total);
  if (i < end) weigh_vectors<2>(scores + i, visible - i, max, factor, weights + i, total);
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
    float* const own = scores + row * stride;
    const float more = dtype == Dtype::kBF16
                           ? weigh_row<uint16_t>(own, rows.visible[row], rows.max[row], factor)
                           : weigh_row<float>(own, rows.visible[row], rows.max[row], factor);
    rows.total[row] = rows.total[row] * rows.decay[row] + more;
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
