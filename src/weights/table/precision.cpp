#include "weights/table/precision.h"

#include <algorithm>

#include "base/error.h"
#include "weights/table/fused_experts.h"

namespace lockstep::weights {
namespace {

// The usual name of a router, whose small errors would choose other experts.
constexpr std::string_view kRouter = ".gate.weight";

// Published checkpoints leave these alone: embeddings, heads and a prediction layer's input.
constexpr std::string_view kNeverFp8[] = {"embed_tokens.weight", "position_embedding.weight",
                                          kHeadName, ".shared_head.head.weight", ".eh_proj.weight"};

bool ends_in_any(std::string_view name, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings, [&](auto ending) { return name.ends_with(ending); });
}

bool may_be_quantized(const NameRules& rules, std::string_view name, const Shape& shape) {
  return shape.ndim() == 2 && !name.ends_with(kRouter) && !ends_in_any(name, rules.never_quantized);
}

Coding choose_coding(Quantization asked, Coding published) {
  const Coding coding = asked == Quantization::kFp8     ? Coding::kFp8
                        : asked == Quantization::kMxfp4 ? Coding::kMxfp4
                                                        : Coding::kNone;
  if (published == Coding::kNone) return coding;
  if (asked == Quantization::kNone || to_string(coding) == to_string(published)) return published;
  fail<InvalidArgument>("the model's config says that it is in {}, so leave quantization out",
                        to_string(published));
}

}  // namespace

Precision::Precision(std::string_view dtype, Quantization quantization,
                     QuantizationConfig published)
    : is_int8(quantization == Quantization::kInt8),
      published_(std::move(published)),
      coding_(choose_coding(quantization, published_.coding())) {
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
  if (ends_in_any(name, rules.always_float32)) return Dtype::kF32;
  const bool is_quantized =
      is_int8 && may_be_quantized(rules, name, shape) && !ends_in_any(name, rules.never_int8);
  return is_quantized ? Dtype::kI8 : compute;
}

Coding Precision::coding(const NameRules& rules, std::string_view name, const Shape& shape) const {
  if (coding_ == Coding::kNone || !may_be_quantized(rules, name, shape)) return Coding::kNone;
  const bool applies =
      is_fp8(coding_) ? !ends_in_any(name, kNeverFp8) : experts_module(name).has_value();
  if (!applies || published_.skips(name)) return Coding::kNone;
  if (coding_ == Coding::kMxfp4 && shape[1] % block_columns(coding_) != 0) {
    fail<InvalidArgument>("{} has {} inputs, but mxfp4 needs a multiple of {}", name, shape[1],
                          block_columns(coding_));
  }
  return coding_;
}

Quantization Precision::method() const {
  if (coding_ == Coding::kNone) return is_int8 ? Quantization::kInt8 : Quantization::kNone;
  return is_fp8(coding_) ? Quantization::kFp8 : Quantization::kMxfp4;
}

std::string Precision::describe() const {
  return fmt::format("{}{}", to_string(compute), is_int8 ? " with int8" : "");
}

}  // namespace lockstep::weights
