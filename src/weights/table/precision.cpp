#include "weights/table/precision.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::weights {
namespace {

// The usual name of a router, whose small errors would choose other experts.
constexpr std::string_view kRouter = ".gate.weight";

}  // namespace

Precision::Precision(std::string_view dtype, Quantization quantization)
    : is_int8(quantization == Quantization::kInt8) {
  if (dtype == "float32") {
    compute = Dtype::kF32;
  } else if (dtype == "float16" || dtype == "half") {
    fail<InvalidArgument>(
        "dtype is \"{}\", in which Lockstep does not compute; use bfloat16, or float32, which "
        "holds "
        "a float16 checkpoint exactly",
        dtype);
  } else if (dtype != "auto" && dtype != "bfloat16") {
    fail<InvalidArgument>("dtype is \"{}\"; use auto, bfloat16 or float32", dtype);
  }
}

Dtype Precision::stored(const NameRules& rules, std::string_view name, const Shape& shape) const {
  const auto ends_name = [&](std::string_view ending) { return name.ends_with(ending); };
  if (std::ranges::any_of(rules.always_float32, ends_name)) return Dtype::kF32;
  const bool is_exempt = ends_name(kRouter) || std::ranges::any_of(rules.never_int8, ends_name);
  return is_int8 && shape.ndim() == 2 && !is_exempt ? Dtype::kI8 : compute;
}

std::string Precision::describe() const {
  return fmt::format("{}{}", to_string(compute), is_int8 ? " with int8" : "");
}

}  // namespace lockstep::weights
