#include "models/quantization.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "models/model.h"

namespace lockstep::models {
namespace {

constexpr std::string_view kQuantizationKey = "quantization_config";

void require_setting(const Config& section, std::string_view key, const std::string& only) {
  if (const std::string value = section.text(key, only); value != only)
    fail<InvalidArgument>("{} is {}, but only {} is supported", key, value, only);
}

Coding read_fp8(const Config& section) {
  require_setting(section, "fmt", "e4m3");
  require_setting(section, "expert_dtype", "fp8");
  // Activations are not quantised at all, so scales that were calibrated for them have no use.
  require_setting(section, "activation_scheme", "dynamic");
  const std::vector<int64_t> block = section.integers("weight_block_size");
  const bool is_per_tensor = section.is_set_to_null("weight_block_size");
  if (is_per_tensor || (!block.empty() && block != std::vector<int64_t>{kCellSide, kCellSide})) {
    fail<InvalidArgument>("weight_block_size is {0}, but only [{1}, {1}] is supported",
                          is_per_tensor ? "null" : fmt::format("{}", block), kCellSide);
  }
  for (const char* key : {"weight_per_tensor", "act_per_tensor"}) {
    if (section.flag(key, false)) fail<InvalidArgument>("{} is not supported", key);
  }
  if (!section.texts("modules_to_convert").empty())
    fail<InvalidArgument>("modules_to_convert is not supported");
  const std::string scales = section.text("scale_fmt", "float");
  if (scales != "float" && scales != "ue8m0")
    fail<InvalidArgument>("scale_fmt is {}, but only float and ue8m0 are supported", scales);
  return scales == "float" ? Coding::kFp8 : Coding::kFp8Ue8m0;
}

weights::QuantizationConfig read_quantization_section(const Config& section) {
  const std::string method = section.text("quant_method", "an unnamed method");
  if (method != "fp8" && method != "mxfp4") {
    fail<InvalidArgument>("checkpoints quantised with {} are not supported; fp8 and mxfp4 are",
                          method);
  }
  const Coding coding = method == "fp8" ? read_fp8(section) : Coding::kMxfp4;
  std::vector<std::string> skipped = section.texts("modules_to_not_convert");
  std::ranges::move(section.texts("ignored_layers"), std::back_inserter(skipped));
  const bool dequantizes = section.flag("dequantize", false);
  for (const Config::UnreadKey& unread : section.unread_keys()) {
    if (unread.prefix.find(kQuantizationKey) != std::string::npos)
      fail<InvalidArgument>("{} is not supported", unread.key);
  }
  return {dequantizes ? Coding::kNone : coding, skipped, name_rules()};
}

}  // namespace

weights::QuantizationConfig read_quantization(const Config& config) {
  if (!config.has(kQuantizationKey)) return {};
  // Its keys are no settings, since a folder that updates an engine may be quantised otherwise.
  const Config section = config.section(kQuantizationKey).unrecorded();
  try {
    return read_quantization_section(section);
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", kQuantizationKey, error.what());
  }
}

}  // namespace lockstep::models
