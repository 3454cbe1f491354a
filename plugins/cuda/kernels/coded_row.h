#pragma once

#include "kernels/arithmetic.h"
#include "kernels/coding.h"

namespace lockstep::gpu {

/// A row of a coded matrix, as runs of elements that share a scale in every coding. Past its end,
/// and past the matrix's last row, there are zeros.
class CodedRow {
 public:
  static constexpr int kRun = block_columns(Coding::kMxfp4);

  CodedRow() = default;
  LOCKSTEP_DEVICE CodedRow(const CodedMatrix& matrix, int row)
      : codes_(matrix.data + matrix.codes_offset(lesser(row, matrix.rows - 1))),
        scales_(matrix.data + matrix.scales_offset(lesser(row, matrix.rows - 1))),
        depth_(row < matrix.rows ? matrix.depth : 0),
        is_fp8_(is_fp8(matrix.coding)) {}

  LOCKSTEP_DEVICE float scale(int k) const {
    if (k >= depth_) return 0;
    return is_fp8_ ? reinterpret_cast<const float*>(scales_)[k / kCellSide]
                   : from_ue8m0(scales_[k / kRun]);
  }

  /// Of an element that the row has.
  LOCKSTEP_DEVICE float value(int k) const {
    return scale(k) *
           (is_fp8_ ? E4m3::decode(codes_[k]) : E2m1::decode(codes_[k / 2] >> k % 2 * 4 & 15));
  }

  /// Starts to copy the codes of the run at `k` into the shared memory that its values will fill.
  LOCKSTEP_DEVICE void fetch(Vector<Bf16>* run, int k) const {
    const int first = is_fp8_ ? k : k / 2;
    const int end = is_fp8_ ? depth_ : depth_ / 2;
    fetch_bytes(run, first, end);
    if (is_fp8_) fetch_bytes(run + 1, first + 16, end);
  }

  /// Turns the codes that have come into bfloat16, in place.
  LOCKSTEP_DEVICE void decode(Vector<Bf16>* run, float scale) const {
    auto* words = reinterpret_cast<Vector<uint32_t>*>(run);
    const Vector<uint32_t> first = words[0];
    if (is_fp8_) {
      const Vector<uint32_t> second = words[1];
      words[0] = decode_eight<E4m3, 8>(first.at[0], first.at[1], scale);
      words[1] = decode_eight<E4m3, 8>(first.at[2], first.at[3], scale);
      words[2] = decode_eight<E4m3, 8>(second.at[0], second.at[1], scale);
      words[3] = decode_eight<E4m3, 8>(second.at[2], second.at[3], scale);
      return;
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i)
      words[i] = decode_eight<E2m1, 4>(first.at[i], first.at[i] >> 16, scale);
  }

 private:
  LOCKSTEP_DEVICE void fetch_bytes(Vector<Bf16>* to, int first, int end) const {
    const int bytes = lesser(greater(end - first, 0), 16);
    copy_async(to, bytes > 0 ? codes_ + first : codes_, bytes);
  }

  // Each word starts with four codes.
  template <typename Code, int kBits>
  static LOCKSTEP_DEVICE Vector<uint32_t> decode_eight(uint32_t low, uint32_t high, float scale) {
    const auto two = [scale](uint32_t codes) {
      constexpr uint32_t kMask = (1 << kBits) - 1;
      return pack_bf16(Code::decode(codes & kMask) * scale,
                       Code::decode(codes >> kBits & kMask) * scale);
    };
    return {{two(low), two(low >> 2 * kBits), two(high), two(high >> 2 * kBits)}};
  }

  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
  int depth_ = 0;
  bool is_fp8_ = false;
};

}  // namespace lockstep::gpu
