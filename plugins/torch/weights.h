#pragma once

#include <lockstep/plugin/platform.h>

#include "memory.h"

/// Weights are row-major. A vector is kept as float32, and an int8 matrix has its scales after it.
namespace lockstep::aten {

size_t stored_bytes(Dtype dtype, const Shape& shape);

/// A vector, or a matrix's stored elements.
at::Tensor elements_of(const Memory& memory, const Weight& weight);
/// An int8 matrix's: [outputs, 1].
at::Tensor scales_of(const Memory& memory, const Weight& weight);

void write_box(const Memory& memory, const Weight& weight, const Box& box,
               const at::Tensor& values);
at::Tensor read_box(const Memory& memory, const Weight& weight, const Box& box);
Inspection inspect_values(const at::Tensor& values, Dtype dtype, const FingerprintKeys& keys);

/// Float32 values as whole multiples of a scale for each run along the last axis.
struct Quantized {
  explicit Quantized(const at::Tensor& values);

  at::Tensor levels;
  at::Tensor scales;
};

}  // namespace lockstep::aten
