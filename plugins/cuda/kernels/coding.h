#pragma once

#include <lockstep/plugin/box.h>
#include <lockstep/plugin/program.h>

#include "runtime/driver.h"
#include "runtime/sizes.h"

namespace lockstep::gpu {

/// A block-scaled matrix on the device. Its codes lie as in a checkpoint, but each row starts on 16
/// bytes. The scales follow, row-major: floats in FP8, and bytes in MXFP4.
struct CodedMatrix {
  static CodedMatrix of(const Weight& weight, std::byte* address) {
    return {reinterpret_cast<uint8_t*>(address), weight.coding, static_cast<int>(weight.shape[0]),
            static_cast<int>(weight.shape[1]), weight.lead_rows};
  }

  constexpr int code_stride() const { return round_up(is_fp8(coding) ? depth : depth / 2, 16); }
  constexpr int scale_stride() const {
    return is_fp8(coding) ? ceil_div(depth, kCellSide) * int{sizeof(float)}
                          : depth / block_columns(Coding::kMxfp4);
  }
  constexpr int64_t codes_offset(int row) const { return int64_t{row} * code_stride(); }
  constexpr int64_t scales_offset(int row) const {
    const int block = is_fp8(coding) ? (row + lead_rows) / kCellSide : row;
    return codes_offset(rows) + int64_t{block} * scale_stride();
  }
  constexpr size_t bytes() const { return rows > 0 ? scales_offset(rows - 1) + scale_stride() : 0; }

  uint8_t* data = nullptr;
  Coding coding = Coding::kNone;
  int rows = 0;
  int depth = 0;
  int lead_rows = 0;  ///< As in Weight.
};

/// Quantises the contiguous values of a box of whole blocks, and keeps the matrix's own rows.
void encode_box(Driver& driver, const CodedMatrix& matrix, const Box& box, const Bf16* values);

/// The reverse, for any box inside the matrix.
void decode_box(Driver& driver, const CodedMatrix& matrix, const Box& box, Bf16* values);

}  // namespace lockstep::gpu
