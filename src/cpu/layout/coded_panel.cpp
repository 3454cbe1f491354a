#include "cpu/layout/coded_panel.h"

#include <cstring>

#include "tensor/floats.h"

namespace lockstep::cpu {
namespace {

// Of the scale of an output's element k, from the start of its panel.
size_t scale_offset(const Panel& panel, const CodedLayout& layout, int64_t output, int64_t k) {
  if (!is_fp8(panel.coding)) return layout.scales_offset(k) + output;
  return layout.scales_offset(k) + (output < panel.first_block_outputs ? 0 : sizeof(float));
}

// Calls use(k, code x scale) for a range of one output's elements.
template <Coding kCoding, typename Use>
void for_each_value(const Panel& panel, int64_t depth, int64_t output, Range range,
                    const Use& use) {
  const CodedLayout layout(kCoding, depth);
  const auto* bytes = reinterpret_cast<const uint8_t*>(panel.bytes.data());
  for (int64_t k = range.begin; k < range.end;) {
    const uint8_t* stored = bytes + scale_offset(panel, layout, output, k);
    float scale = from_ue8m0(*stored);
    if (is_fp8(kCoding)) std::memcpy(&scale, stored, sizeof scale);
    for (const int64_t end = std::min(round_up(k + 1, block_columns(kCoding)), range.end); k < end;
         ++k) {
      const uint8_t byte = bytes[layout.code_offset(output, k)];
      use(k, scale * (is_fp8(kCoding) ? E4m3::decode(byte) : E2m1::decode(byte >> (k & 4) & 15)));
    }
  }
}

template <typename Use>
void for_each_value(const Panel& panel, int64_t depth, int64_t output, Range range,
                    const Use& use) {
  if (is_fp8(panel.coding)) return for_each_value<Coding::kFp8>(panel, depth, output, range, use);
  for_each_value<Coding::kMxfp4>(panel, depth, output, range, use);
}

// From eight codes in order, to four bytes that each have one of the first four and one of the
// rest.
uint32_t pair_halves(uint32_t codes) {
  const auto spread = [](uint32_t four) {
    const uint32_t apart = (four | four << 8) & 0x00FF00FF;
    return (apart | apart << 4) & 0x0F0F0F0F;
  };
  return spread(codes & 0xFFFF) | spread(codes >> 16) << 4;
}

// A last lane that is not full is summed whole, so the rest of it becomes zeros.
void pack_row(std::byte* lane, const std::byte* codes, size_t bytes, Coding coding) {
  const auto put = [&](size_t at, size_t count) {
    uint32_t four = 0;
    std::memcpy(&four, codes + at, count);
    if (!is_fp8(coding)) four = pair_halves(four);
    const uint16_t pairs[] = {static_cast<uint16_t>(four), static_cast<uint16_t>(four >> 16)};
    std::byte* const to = lane + at / kLaneBytes * kLineBytes;
    std::memcpy(to, &pairs[0], sizeof(uint16_t));
    std::memcpy(to + CodedLayout(coding, 0).code_offset(0, 2), &pairs[1], sizeof(uint16_t));
  };
  size_t at = 0;
  for (; at + kLaneBytes <= bytes; at += kLaneBytes) put(at, kLaneBytes);
  if (at < bytes) put(at, bytes - at);
}

template <typename Stored>
void decode_lines_as(const Panel& panel, int64_t depth, Range range, Stored* out) {
  for (int64_t output = 0; output < kPanelWidth; ++output) {
    for_each_value(panel, depth, output, range, [&](int64_t k, float value) {
      out[panel_index<Stored>(output, k - range.begin)] = Stored(value);
    });
  }
}

}  // namespace

void pack_codes(std::byte* storage, const Weight& weight, const Box& box,
                const CodedValues& coded) {
  const Coding coding = weight.coding;
  const CodedLayout layout(coding, weight.shape[1]);
  const PackedMatrix matrix(storage, weight);
  const int64_t end = std::min(box.offset[0] + box.extent[0], weight.shape[0]);
  for (int64_t row = std::max<int64_t>(box.offset[0], 0); row < end; ++row) {
    const Panel panel = matrix.panel(row / kPanelWidth);
    std::byte* const start = storage + (panel.bytes.data() - storage);
    const int64_t output = row % kPanelWidth;
    const int64_t given = row - box.offset[0];
    pack_row(start + layout.code_offset(output, box.offset[1]),
             static_cast<const std::byte*>(coded.codes.data) + given * coded.codes.strides[0],
             coded.codes.shape[1], coding);
    const float* scales = static_cast<const float*>(coded.scales.data) +
                          given / block_rows(coding) * coded.scales.strides[0];
    for (int64_t block = 0; block < coded.scales.shape[1]; ++block) {
      const int64_t k = box.offset[1] + block * block_columns(coding);
      std::byte* const to = start + scale_offset(panel, layout, output, k);
      if (is_fp8(coding)) {
        std::memcpy(to, scales + block, sizeof(float));
      } else {
        *to = std::byte{to_ue8m0(scales[block])};
      }
    }
  }
}

void unpack_codes(const std::byte* storage, const Weight& weight, const Box& box,
                  const TensorView& values) {
  const PackedMatrix matrix(storage, weight);
  const Range columns{box.offset[1], box.offset[1] + box.extent[1]};
  const bool is_rounded = weight.dtype == Dtype::kBF16;
  const int64_t step = values.strides[1];
  with_float_type(values.dtype, [&]<typename Given>(Given) {
    for (int64_t i = 0; i < box.extent[0]; ++i) {
      const int64_t row = box.offset[0] + i;
      Given* const given = static_cast<Given*>(values.data) + i * values.strides[0];
      for_each_value(matrix.panel(row / kPanelWidth), weight.shape[1], row % kPanelWidth, columns,
                     [&](int64_t k, float value) {
                       given[(k - columns.begin) * step] =
                           is_rounded ? convert_float<Given>(BFloat16(value)) : Given(value);
                     });
    }
  });
}

void decode_lines(const Panel& panel, int64_t depth, Range range, Dtype dtype, std::byte* out) {
  if (dtype == Dtype::kF32)
    return decode_lines_as(panel, depth, range, reinterpret_cast<float*>(out));
  range.end = round_up(range.end, 2);  // The spare half of a lane, whose code is 0.
  decode_lines_as(panel, depth, range, reinterpret_cast<BFloat16*>(out));
}

}  // namespace lockstep::cpu
