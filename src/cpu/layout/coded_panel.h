#pragma once

#include <span>

#include "cpu/layout/panel.h"
#include "lockstep/plugin/box.h"
#include "lockstep/plugin/program.h"

/// The panels of a block-scaled matrix, which a product decodes into plain ones as it goes.
///
/// A line of codes stands for two lines of bfloat16: each 16 bytes of it hold the codes for the
/// same 16 bytes of the first line, and then for those of the second. That is the order in which
/// vectors of any width interleave bytes. In MXFP4 the bytes' upper halves stand for two lines
/// more.
///
/// The scales follow the codes, block by block along the depth. MXFP4 has a byte for each output.
/// FP8 has two floats, since a panel's outputs may lie in two blocks.
namespace lockstep::cpu {

using Bytes = std::span<const std::byte>;

/// Where the parts of a coded panel lie.
class CodedLayout {
 public:
  constexpr CodedLayout(Coding coding, int64_t depth) : coding_(coding), depth_(depth) {}

  constexpr int64_t line_depth() const { return int64_t{kLaneBytes} * codes_per_byte(coding_); }
  /// Of the codes that come before element `k`, or with k = depth of all.
  constexpr int64_t lines_before(int64_t k) const { return ceil_div(k, line_depth()); }
  constexpr size_t scales_offset(int64_t k) const {
    return lines_before(depth_) * kLineBytes + k / block_columns(coding_) * scale_bytes();
  }
  constexpr size_t bytes() const {
    return round_up(scales_offset(round_up(depth_, block_columns(coding_))), kLineBytes);
  }

  /// Of the byte with element `k` of an output.
  constexpr size_t code_offset(int64_t output, int64_t k) const {
    return k / line_depth() * kLineBytes + output / 4 * 16 + k / 2 % 2 * 8 + output % 4 * 2 + k % 2;
  }

 private:
  constexpr size_t scale_bytes() const { return is_fp8(coding_) ? 2 * sizeof(float) : kPanelWidth; }

  Coding coding_;
  int64_t depth_;
};

/// One panel of a matrix, plain or coded.
struct Panel {
  Bytes bytes;
  Coding coding = Coding::kNone;
  int first_block_outputs = kPanelWidth;  ///< In FP8, how many take the first of the two scales.
};

/// A matrix's panels.
class PackedMatrix {
 public:
  PackedMatrix(const std::byte* storage, const Weight& weight)
      : storage_(storage),
        panel_bytes_(weight.coding == Coding::kNone
                         ? panel_bytes(weight.dtype, weight.shape[1])
                         : CodedLayout(weight.coding, weight.shape[1]).bytes()),
        coding_(weight.coding),
        lead_rows_(weight.lead_rows) {}

  Coding coding() const { return coding_; }

  Panel panel(int64_t index) const {
    const auto to_next_block =
        static_cast<int>(kCellSide - (lead_rows_ + index * kPanelWidth) % kCellSide);
    return {{storage_ + index * panel_bytes_, panel_bytes_},
            coding_,
            std::min(to_next_block, kPanelWidth)};
  }

 private:
  const std::byte* storage_;
  size_t panel_bytes_;
  Coding coding_;
  int lead_rows_;
};

/// Writes the weight's own rows of a box of whole blocks. Boxes that don't overlap may be written
/// at once.
void pack_codes(std::byte* storage, const Weight& weight, const Box& box, const CodedValues& coded);

void unpack_codes(const std::byte* storage, const Weight& weight, const Box& box,
                  const TensorView& values);

/// Decodes a range of the depth, which starts a block, into lines of that dtype. The kernels do the
/// usual cases many times faster.
void decode_lines(const Panel& panel, int64_t depth, Range range, Dtype dtype, std::byte* out);

}  // namespace lockstep::cpu
