#include "tensor/reduce.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/error.h"
#include "tensor/half.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lockstep {
namespace {

using Inputs = std::span<const std::byte* const>;

template <ReduceOp kOp, typename T>
T combine(T a, T b) {
  if constexpr (kOp == ReduceOp::kMin || kOp == ReduceOp::kMax) {
    const bool better = kOp == ReduceOp::kMin ? b < a : b > a;
    if constexpr (std::is_floating_point_v<T>) return better || __builtin_isnan(b) ? b : a;
    return better ? b : a;
  } else if constexpr (std::is_signed_v<T> && std::is_integral_v<T>) {
    // Signed overflow is undefined, and unsigned arithmetic has the bits that we want.
    return static_cast<T>(combine<kOp, std::make_unsigned_t<T>>(a, b));
  } else {
    return static_cast<T>(kOp == ReduceOp::kSum ? a + b : a * b);
  }
}

template <ReduceOp kOp, typename T>
void fold(Inputs inputs, std::byte* output, size_t count) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  const auto input = [&](size_t i) { return reinterpret_cast<const T*>(inputs[i]); };
  const T* first = input(0);
  const T* last = input(inputs.size() - 1);
  T* result = reinterpret_cast<T*>(output);
  if (inputs.size() == 2) {
    for (size_t i = 0; i < count; ++i) result[i] = T(combine<kOp>(Wide(first[i]), Wide(last[i])));
    return;
  }
  constexpr size_t kBlock = 512;
  Wide partial[kBlock];
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t block = std::min(kBlock, count - at);
    for (size_t i = 0; i < block; ++i) partial[i] = Wide(first[at + i]);
    for (size_t term = 1; term < inputs.size(); ++term) {
      const T* next = input(term) + at;
      for (size_t i = 0; i < block; ++i) partial[i] = combine<kOp>(partial[i], Wide(next[i]));
    }
    for (size_t i = 0; i < block; ++i) result[at + i] = T(partial[i]);
  }
}

template <ReduceOp kOp>
void fold_dtype(Inputs inputs, std::byte* output, size_t length, Dtype dtype) {
  const size_t count = length / size_of(dtype);
  switch (dtype) {
    case Dtype::kF32: return fold<kOp, float>(inputs, output, count);
    case Dtype::kF64: return fold<kOp, double>(inputs, output, count);
    case Dtype::kF16: return fold<kOp, Float16>(inputs, output, count);
    case Dtype::kBF16: return fold<kOp, BFloat16>(inputs, output, count);
    case Dtype::kI8: return fold<kOp, int8_t>(inputs, output, count);
    case Dtype::kU8: return fold<kOp, uint8_t>(inputs, output, count);
    case Dtype::kI32: return fold<kOp, int32_t>(inputs, output, count);
    case Dtype::kI64: return fold<kOp, int64_t>(inputs, output, count);
    case Dtype::kF8: check_reducible(dtype);
  }
}

void fold_any(Inputs inputs, std::byte* output, size_t length, Dtype dtype, ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum: return fold_dtype<ReduceOp::kSum>(inputs, output, length, dtype);
    case ReduceOp::kMin: return fold_dtype<ReduceOp::kMin>(inputs, output, length, dtype);
    case ReduceOp::kMax: return fold_dtype<ReduceOp::kMax>(inputs, output, length, dtype);
    case ReduceOp::kProduct: return fold_dtype<ReduceOp::kProduct>(inputs, output, length, dtype);
  }
}

#if defined(__x86_64__)
/// The same loops on wider vectors.
[[gnu::target("avx2"), gnu::flatten]] void fold_avx2(Inputs inputs, std::byte* output,
                                                     size_t length, Dtype dtype, ReduceOp op) {
  fold_any(inputs, output, length, dtype, op);
}

/// Rounds to nearest and keeps denormals, whatever the calling thread has chosen.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_ & ~kModeBits);
  }
  ~StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kModeBits = 0xE040;  // Flush to zero, rounding, denormals are zero.
  unsigned saved_ = _mm_getcsr();
};
#endif

}  // namespace

void check_reducible(Dtype dtype) {
  if (dtype == Dtype::kF8) fail<InvalidArgument>("{} cannot be reduced", to_string(dtype));
}

void reduce(Inputs inputs, std::byte* output, size_t length, Dtype dtype, ReduceOp op) {
#if defined(__x86_64__)
  const StandardFloatMode mode;
  if (__builtin_cpu_supports("avx2")) return fold_avx2(inputs, output, length, dtype, op);
#endif
  fold_any(inputs, output, length, dtype, op);
}

}  // namespace lockstep
