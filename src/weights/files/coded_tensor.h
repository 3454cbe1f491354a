#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/plugin/coding.h"
#include "weights/files/checkpoint.h"

/// How checkpoints store block-scaled tensors. FP8 has NAME and NAME_scale_inv, and MXFP4 has
/// NAME_blocks and NAME_scales.
namespace lockstep::weights {

struct CodedTensor {
  std::string name;
  Coding coding = Coding::kNone;
  Shape shape;         ///< [outputs, inputs], or [experts, outputs, inputs].
  StoredTensor codes;  ///< These two have as many axes.
  StoredTensor scales;
};

std::string fp8_scales_name(std::string_view codes);
/// The reverse, if it is a name of such scales.
std::optional<std::string> fp8_codes_name(std::string_view scales);
/// Whether it names MXFP4's codes or scales.
bool is_mxfp4_name(std::string_view name);

/// Whether a tensor holds the scales of another in the checkpoint.
bool holds_scales(const Checkpoint& checkpoint, std::string_view name);

/// The tensor whose codes have that name. Throws ModelError unless they are codes, with scales that
/// fit them.
CodedTensor find_coded_tensor(const Checkpoint& checkpoint, const std::string& name);

/// Rows of scales as float32, in `room`.
TensorView widen_scales(const TensorView& stored, std::vector<float>& room);

}  // namespace lockstep::weights
