#include "kernels/coded_row.h"

namespace lockstep::gpu {
namespace {

struct CodedBox {
  CodedBox(const CodedMatrix& whole, const Box& box, const Bf16* contiguous)
      : matrix(whole),
        top(static_cast<int>(box.offset[0])),
        left(static_cast<int>(box.offset[1])),
        rows(static_cast<int>(box.extent[0])),
        columns(static_cast<int>(box.extent[1])),
        values(const_cast<Bf16*>(contiguous)) {}

  constexpr int cells_across() const { return ceil_div(columns, kCellSide); }

  CodedMatrix matrix;
  int top;
  int left;
  int rows;
  int columns;
  Bf16* values;
};

// A block of threads takes one cell, and each of its warps 32 columns of every other row. So a warp
// sees a whole block of MXFP4 at a time.
struct EncodingKernel : Kernel<256> {
  static constexpr int kRowsAtOnce = kThreads / kCellSide;
  static_assert(CodedRow::kRun == kLanes);

  using Shared = float[kThreads / kLanes];

  static LOCKSTEP_DEVICE void keep(const CodedMatrix& m, int row, int k, float x, float largest) {
    const BlockScale block = block_scale(m.coding, largest);
    const float scaled = x * block.factor;
    const uint32_t code = is_fp8(m.coding) ? E4m3::encode(scaled) : E2m1::encode(scaled);
    const uint32_t next = shuffle_xor(code, 1);
    if (row < 0 || row >= m.rows || k < 0) return;
    uint8_t* codes = m.data + m.codes_offset(row);
    uint8_t* scales = m.data + m.scales_offset(row);
    if (is_fp8(m.coding)) {
      codes[k] = static_cast<uint8_t>(code);
      if (k % kCellSide == 0 && (row == 0 || (row + m.lead_rows) % kCellSide == 0))
        reinterpret_cast<float*>(scales)[k / kCellSide] = block.scale;
      return;
    }
    if (k % 2 == 0) codes[k / 2] = static_cast<uint8_t>(code | next << 4);
    if (lane_index() == 0) scales[k / kLanes] = to_ue8m0(block.scale);
  }

  static LOCKSTEP_DEVICE void run(const CodedBox& b) {
    const int column = block_index() % b.cells_across() * kCellSide + thread_index() % kCellSide;
    const int top = block_index() / b.cells_across() * kCellSide;
    const int first = top + thread_index() / kCellSide;
    const int end = lesser(top + kCellSide, b.rows);
    const bool is_inside = column < b.columns;
    const auto value = [&](int row) {
      return is_inside ? widen(b.values[int64_t{row} * b.columns + column]) : 0.0F;
    };

    float largest = 0;
    if (is_fp8(b.matrix.coding)) {
      for (int row = first; row < end; row += kRowsAtOnce)
        largest = maximum(largest, fabsf(value(row)));
      largest = block_reduce(largest, shared_memory<Shared>(), Maximum());
    }
    for (int row = first; row < end; row += kRowsAtOnce) {
      const float x = value(row);
      if (!is_fp8(b.matrix.coding)) largest = warp_reduce(fabsf(x), Maximum());
      keep(b.matrix, b.top + row, is_inside ? b.left + column : -1, x, largest);
    }
  }
};

// A warp takes one row.
struct DecodingKernel : Kernel<256> {
  static constexpr int kRows = kThreads / kLanes;

  static LOCKSTEP_DEVICE void run(const CodedBox& b) {
    const int row = block_index() * kRows + warp_index();
    if (row >= b.rows) return;
    const CodedRow codes(b.matrix, b.top + row);
    for (int column = lane_index(); column < b.columns; column += kLanes)
      b.values[int64_t{row} * b.columns + column] = to_bf16(codes.value(b.left + column));
  }
};

}  // namespace

void encode_box(Driver& driver, const CodedMatrix& matrix, const Box& box, const Bf16* values) {
  const CodedBox coded(matrix, box, values);
  launch<EncodingKernel>(driver, ceil_div(box.extent[0], kCellSide) * coded.cells_across(), coded,
                         sizeof(EncodingKernel::Shared));
}

void decode_box(Driver& driver, const CodedMatrix& matrix, const Box& box, Bf16* values) {
  launch<DecodingKernel>(driver, ceil_div(box.extent[0], DecodingKernel::kRows),
                         CodedBox(matrix, box, values));
}

}  // namespace lockstep::gpu
