#pragma once

#include <string>
#include <string_view>

#include "lockstep/options.h"
#include "lockstep/tensor.h"
#include "weights/table/quantization_config.h"

namespace lockstep::weights {

/// How an engine holds its tensors.
struct Precision {
  /// `dtype` is "auto", "bfloat16" or "float32". Throws InvalidArgument for another name, or if
  /// the checkpoint is quantised in another way.
  Precision(std::string_view dtype, Quantization quantization, QuantizationConfig published = {});
  /// This one knows nothing of the checkpoint, as ModelSpec::precision() does.
  explicit Precision(const EngineOptions& options)
      : Precision(options.dtype, options.quantization) {}

  Dtype stored(const NameRules& rules, std::string_view name, const Shape& shape) const;
  /// Throws InvalidArgument for a matrix that its coding's blocks don't fit.
  Coding coding(const NameRules& rules, std::string_view name, const Shape& shape) const;
  /// The option's, or else the checkpoint's.
  Quantization method() const;
  /// Adapters are never quantised.
  Precision for_adapters() const { return {to_string(compute), Quantization::kNone}; }
  /// Such as "bfloat16" or "bfloat16 with int8". A coding changes weights and no arithmetic, so it
  /// is not named.
  std::string describe() const;

  Dtype compute = Dtype::kBF16;
  bool is_int8;

 private:
  QuantizationConfig published_;
  Coding coding_;
};

}  // namespace lockstep::weights
