#include "weights/table/precision.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::weights {
namespace {

// A router's small errors choose other experts, and half of kv_b_proj is summed along its columns.
constexpr std::string_view kNeverInt8[] = {".gate.weight", ".router.weight", ".kv_b_proj.weight"};

}  // namespace

Precision::Precision(std::string_view dtype, Quantization quantization)
    : is_int8(quantization == Quantization::kInt8) {
  if (dtype == "float32") {
    compute = Dtype::kF32;
  } else if (dtype != "auto" && dtype != "bfloat16") {
    fail<InvalidArgument>("dtype is \"{}\"; use auto, bfloat16 or float32", dtype);
  }
}

Dtype Precision::stored(std::string_view name, const Shape& shape) const {
  if (name.ends_with(".e_score_correction_bias")) return Dtype::kF32;
  const bool is_exempt =
      std::ranges::any_of(kNeverInt8, [&](std::string_view end) { return name.ends_with(end); });
  return is_int8 && shape.ndim() == 2 && !is_exempt ? Dtype::kI8 : compute;
}

std::string Precision::describe() const {
  return fmt::format("{}{}", to_string(compute), is_int8 ? " with int8" : "");
}

}  // namespace lockstep::weights
