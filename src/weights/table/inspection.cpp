#include "weights/table/inspection.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "tensor/floats.h"
#include "tensor/int8.h"
#include "tensor/quantizer.h"
#include "weights/files/coded_tensor.h"
#include "weights/table/names.h"
#include "weights/table/weight_io.h"

namespace lockstep::weights {
namespace {

// All keys are odd, which loses no bit of a difference.
std::vector<uint32_t> column_keys(const TensorView& values, const Shape& offset) {
  const int axis = values.ndim() - 1;
  std::vector<uint32_t> keys(values.shape[axis]);
  for (size_t i = 0; i < keys.size(); ++i)
    keys[i] = static_cast<uint32_t>(hash_combine(0, offset[axis] + i)) | 1;
  return keys;
}

// Calls `visit(first element, key)` for each row, in row-major order.
template <typename Visit>
void for_each_row(const TensorView& values, const Shape& offset, const Visit& visit, int axis = 0,
                  int64_t first = 0, uint64_t key = 1) {
  if (axis == values.ndim() - 1) return visit(first, key | 1);
  for (int64_t i = 0; i < values.shape[axis]; ++i) {
    for_each_row(values, offset, visit, axis + 1, first + i * values.strides[axis],
                 hash_combine(key, offset[axis] + i));
  }
}

// Signed, because the baseline of x86 has a vector maximum only for those.
template <typename Stored>
using BitsOf = std::conditional_t<sizeof(Stored) == 2, int16_t, int32_t>;

[[gnu::always_inline]] inline int16_t bits_of(const BFloat16& value) {
  return static_cast<int16_t>(value.bits);
}
[[gnu::always_inline]] inline int32_t bits_of(float value) { return std::bit_cast<int32_t>(value); }

// The fingerprint is that of the row alone, and 0 if there are no keys.
template <typename Stored>
[[gnu::always_inline]] inline Inspection scan_row_any(std::span<const Stored> row,
                                                      std::span<const uint32_t> keys) {
  using Bits = BitsOf<Stored>;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  constexpr Bits kInfinity = 0x7F800000 >> (32 - 8 * sizeof(Bits));
  Bits largest = 0;
  // A core reads two streams from memory faster than one.
  const size_t half = (row.size() + 1) / 2;
  const std::span<const Stored> back = row.last(half);
  for (size_t i = 0; i < half; ++i) {
    const Bits larger = std::max<Bits>(bits_of(row[i]) & kMagnitude, bits_of(back[i]) & kMagnitude);
    largest = std::max(largest, larger);
  }
  uint64_t sum = 0;
  for (size_t i = 0; i < keys.size(); ++i)
    sum += uint64_t{static_cast<std::make_unsigned_t<Bits>>(bits_of(row[i]))} * keys[i];
  return {largest < kInfinity, sum};
}

#if defined(__x86_64__)
template <typename Stored>
[[gnu::target("avx2")]] Inspection scan_row_avx2(std::span<const Stored> row,
                                                 std::span<const uint32_t> keys) {
  return scan_row_any(row, keys);
}
#endif

template <typename Stored>
Inspection scan_row(std::span<const Stored> row, std::span<const uint32_t> keys) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return scan_row_avx2(row, keys);
#endif
  return scan_row_any(row, keys);
}

template <typename Stored, typename Given>
class Inspector {
 public:
  Inspector(const TensorView& values, const Shape& offset, bool wants_fingerprint)
      : width_(values.shape[values.ndim() - 1]), stride_(values.strides[values.ndim() - 1]) {
    if (std::is_same_v<Stored, Given> && !wants_fingerprint && values.is_contiguous()) {
      result_ = scan_row<Stored>(
          {static_cast<const Stored*>(values.data), static_cast<size_t>(values.numel())}, {});
      return;
    }
    if (wants_fingerprint) column_keys_ = column_keys(values, offset);
    for_each_row(values, offset, [&](int64_t first, uint64_t key) {
      add_row(as_stored(static_cast<const Given*>(values.data) + first), key);
    });
  }

  Inspection result() const { return result_; }

 private:
  const Stored* as_stored(const Given* row) {
    if constexpr (std::is_same_v<Stored, Given>) {
      if (stride_ == 1) return row;
    }
    converted_.resize(width_);
    for (int64_t i = 0; i < std::ssize(converted_); ++i)
      converted_[i] = convert_float<Stored>(row[i * stride_]);
    return converted_.data();
  }

  void add_row(const Stored* row, uint64_t row_key) {
    const Inspection found = scan_row<Stored>({row, width_}, column_keys_);
    result_.is_finite = result_.is_finite && found.is_finite;
    result_.fingerprint += found.fingerprint * row_key;
  }

  size_t width_;
  int64_t stride_;
  std::vector<uint32_t> column_keys_;
  std::vector<Stored> converted_;
  Inspection result_;
};

bool lies_inside(const Box& box, const Shape& whole) {
  if (box.offset.ndim() != whole.ndim() || box.extent.ndim() != whole.ndim()) return false;
  return box.numel() == 0 || intersect(box, Box::whole(whole)) == box;
}

// It takes any dtype.
TensorPart locate(std::string canonical, const NamedTensor& tensor) {
  const auto& [name, values, shard] = tensor;
  if (values.ndim() == 0) fail<InvalidArgument>("{} has the shape [], which no weight has", name);
  if (!shard) return {std::move(canonical), values.shape, Box::whole(values.shape)};
  const Box box{shard->offset, values.shape};
  if (!lies_inside(box, shard->whole)) {
    fail<InvalidArgument>("a shard {} at {} lies outside {}, which has the shape {}",
                          to_string(box.extent), to_string(box.offset), name,
                          to_string(shard->whole));
  }
  return {std::move(canonical), shard->whole, box};
}

}  // namespace

TensorPart describe(const NameRules& rules, const NamedTensor& tensor) {
  const auto& [name, values, shard] = tensor;
  if (is_fp8_offer(name, values.dtype) || is_mxfp4_name(name)) {
    fail<InvalidArgument>(
        "{} is part of a quantised tensor, which is not taken here; give the values that it was "
        "made from",
        name);
  }
  if (!is_floating(values.dtype)) {
    fail<InvalidArgument>("{} is {}, but a weight is float64, float32, float16 or bfloat16", name,
                          to_string(values.dtype));
  }
  return locate(rules.canonical(name), tensor);
}

bool is_fp8_offer(std::string_view name, Dtype dtype) {
  return dtype == Dtype::kF8 || fp8_codes_name(name);
}

TensorPart describe_offer(const NameRules& rules, const NamedTensor& tensor) {
  if (tensor.values.ndim() != 2) return describe(rules, tensor);
  const std::optional<std::string> codes = fp8_codes_name(tensor.name);
  if (codes && is_floating(tensor.values.dtype))
    return locate(fp8_scales_name(rules.canonical(*codes)), tensor);
  if (codes)
    fail<InvalidArgument>("{} is {}; send scales as float32", tensor.name,
                          to_string(tensor.values.dtype));
  if (tensor.values.dtype == Dtype::kF8) return locate(rules.canonical(tensor.name), tensor);
  return describe(rules, tensor);
}

uint64_t hash_rows(const TensorView& matrix, uint64_t seed) {
  for (int64_t i = 0; i < matrix.shape[0]; ++i) {
    const TensorView row = matrix.narrow(0, i, 1);
    seed = hash_bytes({static_cast<const char*>(row.data), row.nbytes()}, {seed}).low;
  }
  return seed;
}

Inspection inspect(const TensorView& values, const Shape& offset, Dtype dtype,
                   bool wants_fingerprint) {
  Inspection result;
  if (values.numel() == 0) return result;
  with_float_type(values.dtype, [&]<typename Given>(Given) {
    result = dtype != Dtype::kF32
                 ? Inspector<BFloat16, Given>(values, offset, wants_fingerprint).result()
                 : Inspector<float, Given>(values, offset, wants_fingerprint).result();
  });
  return result;
}

Inspection inspect_on(Platform& platform, const TensorView& values, const Shape& offset,
                      Dtype dtype, bool wants_fingerprint) {
  if (values.numel() == 0) return {};
  FingerprintKeys keys;
  if (wants_fingerprint) {
    for_each_row(values, offset, [&](int64_t, uint64_t key) { keys.rows.push_back(key); });
    keys.columns = column_keys(values, offset);
  }
  return platform.inspect(values, dtype == Dtype::kF32 ? dtype : Dtype::kBF16, keys);
}

uint64_t stored_fingerprint(const TensorView& values, const Shape& offset, Dtype dtype) {
  if (dtype != Dtype::kI8) return inspect(values, offset, dtype, true).fingerprint;
  const int64_t width = values.shape[1];
  RowQuantizer quantizer;
  std::vector<int8_t> levels(width);
  std::vector<float> row(width);
  uint64_t sum = 0;
  for (int64_t i = 0; i < values.shape[0]; ++i) {
    const float scale = quantizer.quantize(values, i, levels.data());
    for (int64_t k = 0; k < width; ++k) row[k] = static_cast<float>(levels[k]) * scale;
    sum += stored_fingerprint(TensorView::contiguous(row.data(), Dtype::kF32, {1, width}),
                              {offset[0] + i, 0}, Dtype::kF32);
  }
  return sum;
}

uint64_t coded_fingerprint(const TensorView& values, Dtype dtype, Coding coding,
                           Platform* platform) {
  BlockQuantizer quantizer;
  std::vector<BFloat16> room;
  uint64_t sum = 0;
  for (int64_t top = 0; top < values.shape[0]; top += kCellSide) {
    TensorView rows = values.narrow(0, top, std::min<int64_t>(kCellSide, values.shape[0] - top));
    if (platform != nullptr) rows = on_host(*platform, rows, room);
    const TensorView held = quantizer.dequantize(quantizer.quantize(coding, rows));
    sum += stored_fingerprint(held, {top, 0}, dtype);
  }
  return sum;
}

void Digest::add(const std::string& name, const Shape& shape, uint64_t fingerprint) {
  tensors_.try_emplace(name, Entry{shape}).first->second.fingerprint += fingerprint;
}

std::string Digest::finish(const NameRules& rules, const Precision& precision) && {
  if (const auto head = tensors_.find(std::string(kHeadName)); head != tensors_.end()) {
    std::string_view name = "model.embed_tokens.weight";
    for (const std::string_view other : rules.embeddings) {
      if (tensors_.contains(std::string(other))) name = other;
    }
    const Entry& embedding = tensors_.emplace(name, head->second).first->second;
    if (embedding == head->second) tensors_.erase(head);
  }
  Hash128 hash = hash_bytes(precision.describe());
  for (const auto& [name, entry] : tensors_) {
    hash =
        hash_bytes(fmt::format("{} {} {}", name, to_string(entry.shape), entry.fingerprint), hash);
  }
  return fmt::format("{:016x}{:016x}", hash.high, hash.low);
}

}  // namespace lockstep::weights
