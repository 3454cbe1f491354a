#pragma once

#include "kernels/device_batch.h"

/// The kernels that compute each row from itself alone. `rows` bounds the batch's.
namespace lockstep::gpu {

/// Its inputs are float32.
struct Elementwise {
  enum class Kind : uint8_t { kAdd, kScale, kCast, kGelu, kGatedSilu };

  const RowRange* rows = nullptr;
  Kind kind = Kind::kAdd;
  Matrix a;
  Matrix b;
  Matrix out;  ///< Float32 for the first two kinds, and bfloat16 for the others.
  float factor = 1;
};

void map_elements(Driver& driver, const Elementwise& elementwise, int rows);

inline constexpr int kWidestNorm = 16384;

/// An RMS norm or, with a bias, a layer norm. Its sums have one fixed tree for a given width.
struct Norm {
  const RowRange* rows = nullptr;
  Matrix x;
  Matrix addend;  ///< If there is one, x + addend goes to `sum`, and is what is normalised.
  Matrix sum;
  const float* scale = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  Matrix out;
  bool is_rounded = false;  ///< To bfloat16.
};

void normalise(Driver& driver, const Norm& norm, int rows);

}  // namespace lockstep::gpu
