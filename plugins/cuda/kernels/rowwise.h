#pragma once

#include "kernels/activation.h"
#include "kernels/device_batch.h"

/// The kernels that compute each row from itself alone. `rows` bounds the batch's.
namespace lockstep::gpu {

/// Its inputs are float32.
struct Elementwise {
  enum class Kind : uint8_t { kAdd, kScale, kSoftCap, kCast, kGelu, kGated };

  /// Whether the output is bfloat16, and not float32.
  static constexpr bool rounds(Kind of) { return of >= Kind::kCast; }

  const RowRange* rows = nullptr;
  Kind kind = Kind::kAdd;
  Matrix a;
  Matrix b;
  Matrix out;
  float factor = 1;  ///< Or the cap.
  Activation activation;
};

void map_elements(Driver& driver, const Elementwise& elementwise, int rows);

/// op::SigmoidGate
struct SigmoidGating {
  const RowRange* rows = nullptr;
  ColumnView gate;
  Matrix x;
  Matrix out;
  bool is_rounded = false;  ///< Both x and `out` are bfloat16.
};

void gate_by_sigmoid(Driver& driver, const SigmoidGating& gating, int rows);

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
  float offset = 0;  ///< Of the scale.
  Matrix out;
  bool is_rounded = false;  ///< To bfloat16.
};

void normalise(Driver& driver, const Norm& norm, int rows);

/// An op::RmsNorm of each head, or none if it has no scale.
struct HeadNorm {
  const float* scale = nullptr;
  float epsilon = 0;
  float offset = 0;
};

/// op::GatedHeadNorm
struct HeadGating {
  const RowRange* rows = nullptr;
  ColumnView gate;
  Matrix x;
  HeadNorm norm;
  int head_dim = 0;
  Matrix out;
};

void normalise_heads(Driver& driver, const HeadGating& gating, int rows);

}  // namespace lockstep::gpu
