// Vector building blocks. Included once per instruction set, by targets.cpp.

// For the body of a loop, so that the test for a short last vector folds away.
#undef LOCKSTEP_LOOP_BODY
#define LOCKSTEP_LOOP_BODY HWY_ATTR __attribute__((always_inline))

namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr size_t kLanes = hn::MaxLanes(kFloats);
using Vector = hn::Vec<decltype(kFloats)>;

static_assert(kLanes <= kVectorSlack);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// Calls body(index, count) for each vector of an array. The last goes through the same code as the
/// others, so that no element's bits depend on where a rank's share ends.
template <typename Body>
HWY_INLINE void for_each_vector(size_t n, const Body& body) {
  size_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

/// The lanes past `count` are `fill`.
HWY_INLINE Vector load(const float* x, size_t count, float fill = 0) {
  if (count == kLanes) return hn::LoadU(kFloats, x);
  const auto wanted = hn::FirstN(kFloats, count);
#if HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes] = {};
  std::memcpy(lanes, x, count * sizeof(float));
  return hn::IfThenElse(wanted, hn::LoadU(kFloats, lanes), splat(fill));
#else
  return hn::IfThenElse(wanted, hn::MaskedLoad(wanted, kFloats, x), splat(fill));
#endif
}

template <typename V, typename T>
HWY_INLINE void store(V vector, T* out, size_t count) {
  const hn::DFromV<V> tag;
  if (count == kLanes) {
    hn::StoreU(vector, tag, out);
  } else {
#if HWY_ARCH_X86
    hn::BlendedStore(vector, hn::FirstN(tag, count), tag, out);
#else
    // NEON's blend would read and write back what follows, which may be another thread's.
    T lanes[kLanes];
    hn::StoreU(vector, tag, lanes);
    std::memcpy(out, lanes, count * sizeof(T));
#endif
  }
}

HWY_INLINE float sum_lanes(Vector v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

/// Calls body(i) for each i below kCount, unrolled.
template <size_t kCount, typename Body>
HWY_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) body(i);
}

// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23F;

// series * 2^n, or 0 where x < -80.
HWY_INLINE Vector scale_or_flush(Vector series, Vector n, Vector x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const __mmask16 is_kept = _mm512_cmp_ps_mask(x.raw, splat(-80).raw, _CMP_NLT_UQ);
  return {_mm512_maskz_scalef_ps(is_kept, series.raw, n.raw)};  // The same bits as below.
#else
  const auto low_bits = hn::BitCast(kWords, n + splat(kRounder));
  const auto exponent = hn::ShiftLeft<23>(low_bits + hn::Set(kWords, 127));
  return hn::IfThenZeroElse(x < splat(-80), series * hn::BitCast(kFloats, exponent));
#endif
}

/// e^x for x <= 0, within 2 ulp. Below e^-80 it is 0, which keeps slow denormals out of later sums.
///
/// Each step waits for the one before, for longer than a core looks ahead. So the vectors take
/// every step together.
template <size_t kCount>
HWY_INLINE void exp_nonpositive(Vector (&x)[kCount]) {
  // x = n ln 2 + r
  Vector n[kCount];
  Vector r[kCount];
  Vector series[kCount];
  unrolled<kCount>([&](size_t i) LOCKSTEP_LOOP_BODY {
    n[i] = hn::MulAdd(x[i], splat(1.44269504F), splat(kRounder)) - splat(kRounder);
  });
  // ln 2 in two parts, of which the first is short enough for an exact product.
  unrolled<kCount>([&](size_t i) LOCKSTEP_LOOP_BODY {
    r[i] = hn::MulAdd(n[i], splat(2.12194440e-4F), hn::MulAdd(n[i], splat(-0.693359375F), x[i]));
    series[i] = splat(1.0F / 5040);
  });
#pragma GCC unroll 7
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    unrolled<kCount>([&](size_t i) LOCKSTEP_LOOP_BODY {
      series[i] = hn::MulAdd(series[i], r[i], splat(coefficient));
    });
  }
  unrolled<kCount>([&](size_t i)
                       LOCKSTEP_LOOP_BODY { x[i] = scale_or_flush(series[i], n[i], x[i]); });
}

HWY_INLINE Vector exp_nonpositive(Vector x) {
  Vector one[] = {x};
  exp_nonpositive(one);
  return one[0];
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
