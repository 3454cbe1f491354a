// Kernels over one row of activations. Included once per instruction set, by targets.cpp.

namespace lockstep::cpu::HWY_NAMESPACE {

// Rounds to nearest, ties to even. Highway's own conversion truncates.
HWY_INLINE auto to_bfloat16_bits(Vector x) {
  const auto bits = hn::BitCast(kWords, hn::IfThenElse(hn::IsNaN(x), splat(NAN), x));
  const auto odd = hn::ShiftRight<16>(bits) & hn::Set(kWords, 1);
  const auto upper = hn::ShiftRight<16>(bits + odd + hn::Set(kWords, 0x7FFF));
  const hn::Rebind<uint16_t, decltype(kFloats)> halves;
  return hn::DemoteTo(halves, hn::BitCast(hn::ScalableTag<int32_t>(), upper));
}

HWY_INLINE void store_as(void* out, Dtype dtype, const float* x, size_t n) {
  if (dtype == Dtype::kF32) {
    for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
      store(load(x + i, count), static_cast<float*>(out) + i, count);
    });
    return;
  }
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(to_bfloat16_bits(load(x + i, count)), static_cast<uint16_t*>(out) + i, count);
  });
}

HWY_INLINE void add(float* out, const float* a, const float* b, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(load(a + i, count) + load(b + i, count), out + i, count);
  });
}

inline void store_tile(std::byte* out, size_t stride, Dtype dtype, const float* tile, size_t rows,
                       size_t n) {
  for (size_t row = 0; row < rows; ++row)
    store_as(out + row * stride, dtype, tile + row * kPanelWidth, n);
}

inline void add_to_tile(float* tile, const float* bias, size_t rows, size_t n) {
  for (size_t row = 0; row < rows; ++row, tile += kPanelWidth) add(tile, tile, bias, n);
}

inline void add_scaled(float* sum, const float* x, float factor, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(hn::MulAdd(load(x + i, count), splat(factor), load(sum + i, count)), sum + i, count);
  });
}

inline void add_products(float* sum, const float* a, const float* b, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(hn::MulAdd(load(a + i, count), load(b + i, count), load(sum + i, count)), sum + i, count);
  });
}

inline void scale(float* x, float factor, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(load(x + i, count) * splat(factor), x + i, count);
  });
}

inline float sum(const float* x, size_t n) {
  Vector total = splat(0);
  for_each_vector(
      n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY { total = total + load(x + i, count); });
  return sum_lanes(total);
}

inline void center(float* out, const float* x, size_t n) {
  const Vector mean = splat(sum(x, n) / static_cast<float>(n));
  for_each_vector(n, [&](size_t i, size_t count)
                         LOCKSTEP_LOOP_BODY { store(load(x + i, count) - mean, out + i, count); });
}

inline void rms_norm(float* out, const float* x, const Norm& norm, size_t n) {
  Vector squares = splat(0);
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector v = load(x + i, count);
    squares = hn::MulAdd(v, v, squares);
  });
  const float mean = sum_lanes(squares) / static_cast<float>(n);
  const Vector inverse = splat(1) / hn::Sqrt(splat(mean + norm.epsilon));
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector scale = load(norm.scale + i, count) + splat(norm.offset);
    store(load(x + i, count) * inverse * scale, out + i, count);
  });
}

// 1 / (1 + e) or e / (1 + e) with e = exp(-|x|), which cannot overflow.
HWY_INLINE Vector sigmoid_of(Vector x) {
  const Vector e = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), e, splat(1)) / (splat(1) + e);
}

inline void sigmoid(float* out, const float* x, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(sigmoid_of(load(x + i, count)), out + i, count);
  });
}

// (1 + tanh(y)) / 2 is sigmoid(2 y).
HWY_INLINE Vector gelu_of(Vector x) {
  constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
  constexpr float kCubic = kLinear * 0.044715F;
  return x * sigmoid_of(x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)));
}

inline void gelu(float* out, const float* x, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(gelu_of(load(x + i, count)), out + i, count);
  });
}

inline void gated_gelu(float* out, const float* gate, const float* up, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(gelu_of(load(gate + i, count)) * load(up + i, count), out + i, count);
  });
}

// By comparison, since Min and Max would drop a NaN.
HWY_INLINE Vector at_most(Vector x, Vector limit) { return hn::IfThenElse(x > limit, limit, x); }

inline void gated_clamped(float* out, const float* gate, const float* up, float alpha, float limit,
                          size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector g = at_most(load(gate + i, count), splat(limit));
    const Vector raw = load(up + i, count);
    const Vector u = hn::CopySign(at_most(hn::Abs(raw), splat(limit)), raw);
    store(g * sigmoid_of(g * splat(alpha)) * (u + splat(1)), out + i, count);
  });
}

inline void sigmoid_gate(float* out, const float* gate, const float* x, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(sigmoid_of(load(gate + i, count)) * load(x + i, count), out + i, count);
  });
}

// Near 0 the quotient would lose its digits to 1 - e, and the series is exact there.
HWY_INLINE Vector tanh_of(Vector x) {
  const Vector e = exp_nonpositive(hn::Abs(x) * splat(-2));
  const Vector far = hn::CopySign((splat(1) - e) / (splat(1) + e), x);
  const Vector square = x * x;
  Vector series = splat(62.0F / 2835);
#pragma GCC unroll 4
  for (const float coefficient : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    series = hn::MulAdd(series, square, splat(coefficient));
  return hn::IfThenElse(square < splat(0.09F), x * series, far);
}

inline void soft_cap(float* out, const float* x, float factor, float cap, size_t n) {
  const Vector inner = splat(factor / cap);
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    store(tanh_of(load(x + i, count) * inner) * splat(cap), out + i, count);
  });
}

inline void gated_silu(float* out, const float* gate, const float* up, size_t n) {
  for_each_vector(n, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector g = load(gate + i, count);
    store(g * sigmoid_of(g) * load(up + i, count), out + i, count);
  });
}

inline void rotate(float* out, const float* x, const float* angles, size_t n) {
  const size_t half = n / 2;
  for_each_vector(half, [&](size_t i, size_t count) LOCKSTEP_LOOP_BODY {
    const Vector first = load(x + i, count);
    const Vector second = load(x + half + i, count);
    const Vector cosine = load(angles + i, count);
    const Vector sine = load(angles + half + i, count);
    store(first * cosine - second * sine, out + i, count);
    store(second * cosine + first * sine, out + half + i, count);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
