#pragma once

#include <vector>

#include "lockstep/plugin/platform.h"
#include "weights/table/copy_plan.h"

/// An update may bring a matrix in FP8, as two tensors with a checkpoint's names and in any pieces.
/// Those may be on the platform's device.
namespace lockstep::weights {

/// The scales of a part of a matrix, which starts a block.
TensorPart fp8_scales_of(const TensorPart& codes);

/// What inspect() is to plain values. Only the fingerprints of equal boxes can be compared.
Inspection inspect_fp8(Platform& platform, const TensorView& codes_or_scales);

/// Holds a box's codes and scales on the host until both are whole.
class ArrivingCodes {
 public:
  explicit ArrivingCodes(const Box& box);

  /// Each takes a box in the coordinates of its own tensor.
  void add_codes(Platform& platform, const Box& piece, const TensorView& codes);
  void add_scales(Platform& platform, const Box& piece, const TensorView& scales);

  bool is_whole() const { return lacking_ == 0; }
  CodedValues coded() const;

 private:
  Box box_;
  Box blocks_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  int64_t lacking_;
};

}  // namespace lockstep::weights
