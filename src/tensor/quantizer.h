#pragma once

#include <vector>

#include "lockstep/plugin/coding.h"
#include "tensor/half.h"

namespace lockstep {

/// Converts between floats and block-scaled codes on the host. A result lasts until the next call
/// of the same method.
class BlockQuantizer {
 public:
  /// Takes whole blocks of finite values, of any floating dtype and strides.
  CodedValues quantize(Coding coding, const TensorView& values);
  /// Each code times its scale, in float32.
  TensorView dequantize(const CodedValues& coded);

 private:
  void round_rows(const TensorView& rows);

  std::vector<BFloat16> rounded_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<float> values_;
};

/// Whether no code is NaN, and no scale could take a code past the largest bfloat16.
bool is_finite(const CodedValues& coded);

}  // namespace lockstep
