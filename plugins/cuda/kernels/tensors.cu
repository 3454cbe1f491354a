#include <lockstep/plugin/random.h>

#include "kernels/arithmetic.h"
#include "kernels/tensors.h"

namespace lockstep::gpu {
namespace {

// A TensorView as rows, which are its last axis.
struct Strided {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kF32;
  int outer_axes = 0;
  int64_t extents[Shape::kMaxDims] = {};
  int64_t strides[Shape::kMaxDims] = {};  // In bytes.
  int64_t rows = 1;
  int64_t width = 1;
  int64_t step = 0;  // From one column to the next.

  explicit Strided(const TensorView& view)
      : data(static_cast<std::byte*>(view.data)),
        dtype(view.dtype),
        outer_axes(greater(view.ndim() - 1, 0)) {
    for (int axis = 0; axis < view.ndim(); ++axis) {
      rows *= width;
      width = extents[axis] = view.shape[axis];
      step = strides[axis] = view.strides[axis] * static_cast<int64_t>(size_of(dtype));
    }
  }

  LOCKSTEP_DEVICE std::byte* row(int64_t index) const {
    std::byte* start = data;
    for (int axis = outer_axes - 1; axis > 0; --axis) {
      start += index % extents[axis] * strides[axis];
      index /= extents[axis];
    }
    return start + index * strides[0];
  }
};

template <typename T>
LOCKSTEP_DEVICE T& element_at(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

LOCKSTEP_DEVICE float widen_half(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fff) << 13;
  const bool is_special = (bits & 0x7c00) == 0x7c00;
  const float x = is_special ? float_of(magnitude | 0x7f800000) : float_of(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -x : x;
}

LOCKSTEP_DEVICE float load_float(std::byte* address, Dtype dtype, bool rounds) {
  if (dtype == Dtype::kBF16) return widen(element_at<Bf16>(address));
  const float x = dtype == Dtype::kF32   ? element_at<float>(address)
                  : dtype == Dtype::kF16 ? widen_half(element_at<uint16_t>(address))
                                         : static_cast<float>(element_at<double>(address));
  return rounds ? widen(to_bf16(x)) : x;
}

// A fixed grid, whose warps take pieces of rows in turn.
struct TensorKernel : Kernel<256> {
  static constexpr int kPiece = 1024;
  static constexpr int kWarps = kThreads / kLanes;

  static int64_t blocks(const Driver& driver, const Strided& tensor) {
    const int64_t pieces = tensor.rows * ceil_div(tensor.width, kPiece);
    return lesser<int64_t>(ceil_div(pieces, kWarps), 8 * driver.properties().multiprocessors);
  }

  template <typename Visit>
  static LOCKSTEP_DEVICE void for_each_piece(const Strided& tensor, Visit visit) {
    const int64_t each = ceil_div(tensor.width, kPiece);
    for (int64_t piece = block_index() * kWarps + warp_index(); piece < tensor.rows * each;
         piece += block_count() * kWarps) {
      const int64_t first = piece % each * kPiece;
      visit(piece / each, first, static_cast<int>(lesser<int64_t>(tensor.width - first, kPiece)));
    }
  }

  static LOCKSTEP_DEVICE void add_to(uint64_t* total, uint64_t x) {
    x = warp_reduce(x, Sum());
    if (lane_index() == 0 && x != 0) atomic_add(total, x);
  }
};

struct Conversion {
  Strided from;
  Strided to;
  bool rounds;
};

struct ConversionKernel : TensorKernel {
  template <typename T>
  static LOCKSTEP_DEVICE void move(std::byte* to, int64_t to_step, std::byte* from,
                                   int64_t from_step, int count) {
    LOCKSTEP_UNROLL_8
    for (int i = lane_index(); i < count; i += kLanes)
      element_at<T>(to + i * to_step) = element_at<T>(from + i * from_step);
  }

  static LOCKSTEP_DEVICE void move_bits(const Conversion& c, std::byte* to, std::byte* from,
                                        int n) {
    const auto size = static_cast<int>(size_of(c.from.dtype));
    const auto ends =
        reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | n * size;
    if (c.from.step == size && c.to.step == size && ends % 16 == 0)
      return move<Vector<uint32_t>>(to, 16, from, 16, n * size / 16);
    if (size == 1) return move<uint8_t>(to, c.to.step, from, c.from.step, n);
    if (size == 2) return move<uint16_t>(to, c.to.step, from, c.from.step, n);
    if (size == 4) return move<uint32_t>(to, c.to.step, from, c.from.step, n);
    move<uint64_t>(to, c.to.step, from, c.from.step, n);
  }

  static LOCKSTEP_DEVICE void run(const Conversion& c) {
    for_each_piece(c.from, [&](int64_t row, int64_t first, int count) {
      std::byte* from = c.from.row(row) + first * c.from.step;
      std::byte* to = c.to.row(row) + first * c.to.step;
      if (c.from.dtype == c.to.dtype && (!c.rounds || c.to.dtype == Dtype::kBF16))
        return move_bits(c, to, from, count);
      LOCKSTEP_UNROLL_8
      for (int i = lane_index(); i < count; i += kLanes) {
        const float x = load_float(from + i * c.from.step, c.from.dtype, c.rounds);
        std::byte* out = to + i * c.to.step;
        if (c.to.dtype == Dtype::kBF16) element_at<Bf16>(out) = to_bf16(x);
        if (c.to.dtype == Dtype::kF32) element_at<float>(out) = x;
        if (c.to.dtype == Dtype::kF64) element_at<double>(out) = x;
      }
    });
  }
};

struct Inspecting {
  Strided values;
  bool rounds;
  const uint64_t* row_keys;
  const uint32_t* column_keys;
  Findings* findings;
};

struct InspectionKernel : TensorKernel {
  // For most of an update, which is read at the memory's rate.
  static LOCKSTEP_DEVICE int count_faults(const Vector<Bf16>* vectors, int count) {
    int faults = 0;
    LOCKSTEP_UNROLL_8
    for (int i = lane_index(); i < count; i += kLanes) {
      const Vector<Bf16> eight = vectors[i];
      LOCKSTEP_UNROLL
      for (const Bf16 x : eight.at) faults += is_finite(widen(x)) ? 0 : 1;
    }
    return faults;
  }

  static LOCKSTEP_DEVICE void run(const Inspecting& n) {
    Findings own;
    for_each_piece(n.values, [&](int64_t row, int64_t first, int count) {
      std::byte* from = n.values.row(row) + first * n.values.step;
      const bool is_plain = n.values.dtype == Dtype::kBF16 && n.values.step == sizeof(Bf16) &&
                            (reinterpret_cast<uintptr_t>(from) | count * sizeof(Bf16)) % 16 == 0;
      if (is_plain && n.row_keys == nullptr) {
        own.faults += count_faults(&element_at<Vector<Bf16>>(from), count / 8);
        return;
      }
      uint64_t sum = 0;
      LOCKSTEP_UNROLL_8
      for (int i = lane_index(); i < count; i += kLanes) {
        const float x = load_float(from + i * n.values.step, n.values.dtype, n.rounds);
        own.faults += is_finite(x) ? 0 : 1;
        if (n.row_keys != nullptr)
          sum += uint64_t{bits_of(x) >> (n.rounds ? 16 : 0)} * n.column_keys[first + i];
      }
      if (n.row_keys != nullptr) own.fingerprint += sum * n.row_keys[row];
    });
    add_to(&n.findings->faults, own.faults);
    add_to(&n.findings->fingerprint, own.fingerprint);
  }
};

struct Comparison {
  Strided a;
  Strided b;
  Findings* findings;
};

struct ComparisonKernel : TensorKernel {
  static LOCKSTEP_DEVICE void run(const Comparison& c) {
    uint64_t faults = 0;
    for_each_piece(c.a, [&](int64_t row, int64_t first, int count) {
      const uint32_t* a = &element_at<uint32_t>(c.a.row(row)) + first;
      const uint32_t* b = &element_at<uint32_t>(c.b.row(row)) + first;
      for (int i = lane_index(); i < count; i += kLanes) faults += a[i] != b[i] ? 1 : 0;
    });
    add_to(&c.findings->faults, faults);
  }
};

struct Sweep {
  Vector<uint64_t>* vectors;
  int64_t count;
  uint64_t seed = 0;
  Findings* findings = nullptr;
};

struct NoiseKernel : Kernel<256> {
  static LOCKSTEP_DEVICE void run(const Sweep& s) {
    // Each bfloat16 keeps its sign, its fraction, and four bits of an exponent from -15 to 0.
    constexpr uint64_t kRandom = 0x87ff87ff87ff87ff;
    constexpr uint64_t kFixed = 0x3800380038003800;
    for (int64_t i = block_index() * kThreads + thread_index(); i < s.count;
         i += block_count() * kThreads) {
      const uint64_t bits = hash_combine(s.seed, i);
      s.vectors[i] = {{(bits & kRandom) | kFixed, (mix_bits(bits) & kRandom) | kFixed}};
    }
  }
};

struct ReadingKernel : TensorKernel {
  static LOCKSTEP_DEVICE void run(const Sweep& s) {
    uint64_t sum = 0;
    LOCKSTEP_UNROLL_8
    for (int64_t i = block_index() * kThreads + thread_index(); i < s.count;
         i += block_count() * kThreads) {
      const Vector<uint64_t> x = s.vectors[i];
      sum += x.at[0] ^ x.at[1];
    }
    add_to(&s.findings->fingerprint, sum);
  }
};

template <typename K>
void sweep(Driver& driver, std::span<std::byte> memory, uint64_t seed, Findings* findings) {
  const Sweep all{reinterpret_cast<Vector<uint64_t>*>(memory.data()), std::ssize(memory) / 16, seed,
                  findings};
  launch<K>(driver, 8 * driver.properties().multiprocessors, all);
}

}  // namespace

void convert(Driver& driver, const TensorView& from, const TensorView& to, bool rounds) {
  if (to.dtype == Dtype::kF16 && (from.dtype != to.dtype || rounds))
    throw InvalidArgument("the platform cuda does not convert to float16");
  const Conversion conversion{Strided(from), Strided(to), rounds};
  launch<ConversionKernel>(driver, TensorKernel::blocks(driver, conversion.from), conversion);
}

void inspect_values(Driver& driver, const TensorView& values, bool rounds, const uint64_t* row_keys,
                    const uint32_t* column_keys, Findings* findings) {
  const Inspecting inspecting{Strided(values), rounds, row_keys, column_keys, findings};
  launch<InspectionKernel>(driver, TensorKernel::blocks(driver, inspecting.values), inspecting);
}

void compare_words(Driver& driver, const TensorView& a, const void* b, Findings* findings) {
  TensorView other = a;
  other.data = const_cast<void*>(b);
  const Comparison comparison{Strided(a), Strided(other), findings};
  launch<ComparisonKernel>(driver, TensorKernel::blocks(driver, comparison.a), comparison);
}

void fill_with_noise(Driver& driver, std::span<std::byte> memory, uint64_t seed) {
  sweep<NoiseKernel>(driver, memory, seed, nullptr);
}

void read_through(Driver& driver, std::span<std::byte> memory, Findings* findings) {
  sweep<ReadingKernel>(driver, memory, 0, findings);
}

}  // namespace lockstep::gpu
