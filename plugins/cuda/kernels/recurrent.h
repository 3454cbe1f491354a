#pragma once

#include "kernels/device_batch.h"

/// The kernels that keep a state for each sequence. `rows` bounds the batch's.
namespace lockstep::gpu {

/// A RecurrentState, with its address.
struct StateView {
  std::byte* start = nullptr;
  size_t slot_stride = 0;

  LOCKSTEP_PORTABLE float* of(const Chunk& chunk) const {
    return reinterpret_cast<float*>(start + chunk.state * slot_stride);
  }
};

/// op::CausalConvolution. A slot holds the sequence's last rows, the newest first.
struct Convolution {
  static constexpr int kMostTaps = 8;

  struct Input {
    ColumnView x;
    const Bf16* kernel = nullptr;
  };

  const DeviceBatch* batch = nullptr;
  const Input* inputs = nullptr;
  int taps = 0;
  StateView state;
  Matrix out;
};

void convolve(Driver& driver, const Convolution& convolution, int rows);

/// What one row does to one value head. With these, its q and k need not be normalised:
///
///     change = write * (v - recall * k^T S);  output = read * q^T S + echo * change
///     S = decay * S + k change^T
struct alignas(16) DeltaFactors {
  float decay;
  float recall;
  float write;
  float read;
  float echo;
};

/// op::DeltaRule. A slot holds each value head's S, transposed.
struct DeltaRecurrence {
  static constexpr int kWidestKey = 128;

  const DeviceBatch* batch = nullptr;
  Matrix qkv;
  ColumnView b;
  ColumnView a;
  const float* log_rates = nullptr;
  const float* step_biases = nullptr;
  int key_heads = 0;
  int group_size = 1;
  int key_dim = 0;
  int value_dim = 0;
  StateView state;
  DeltaFactors* factors = nullptr;  ///< Room for each row and value head.
  Matrix out;

  constexpr int value_heads() const { return key_heads * group_size; }
};

void apply_delta_rule(Driver& driver, const DeltaRecurrence& recurrence, int rows);

}  // namespace lockstep::gpu
