#pragma once

#include <type_traits>

#include "lockstep/tensor.h"
#include "tensor/half.h"

namespace lockstep {

constexpr bool is_floating(Dtype dtype) {
  return dtype == Dtype::kF64 || dtype == Dtype::kF32 || dtype == Dtype::kF16 ||
         dtype == Dtype::kBF16;
}

/// Calls visit(T()) with the C++ type of a floating dtype.
template <typename Visitor>
void with_float_type(Dtype dtype, const Visitor& visit) {
  switch (dtype) {
    case Dtype::kF64: return visit(0.0);
    case Dtype::kF16: return visit(Float16());
    case Dtype::kBF16: return visit(BFloat16());
    default: return visit(0.0F);
  }
}

/// By way of float32, as in torch.
template <typename To, typename From>
To convert_float(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return To(static_cast<float>(value));
  }
}

}  // namespace lockstep
