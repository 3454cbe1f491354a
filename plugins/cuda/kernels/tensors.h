#pragma once

#include <lockstep/tensor.h>

#include "runtime/driver.h"

/// The kernels that read and write tensors of any strides, all of them on the device.
namespace lockstep::gpu {

/// Between equal dtypes it moves bits. Otherwise it converts floats by way of float32, and `to` is
/// not float16. With `rounds`, each value is first rounded to bfloat16.
void convert(Driver& driver, const TensorView& from, const TensorView& to, bool rounds = false);

/// Kernels add to these.
struct Findings {
  uint64_t faults = 0;
  uint64_t fingerprint = 0;
};

/// Platform::inspect(), whose faults are values that are not finite. The keys may be null.
void inspect_values(Driver& driver, const TensorView& values, bool rounds, const uint64_t* row_keys,
                    const uint32_t* column_keys, Findings* findings);

/// Counts the rows' 32-bit words that differ as faults.
void compare_words(Driver& driver, const TensorView& a, const void* b, Findings* findings);

/// Pairs of bfloat16, or floats, of either sign and widely varying exponents. A sum of their
/// products in another order almost surely has other bits.
void fill_with_noise(Driver& driver, std::span<std::byte> memory, uint64_t seed);

/// Reads all of it and keeps nothing, to measure the bandwidth.
void read_through(Driver& driver, std::span<std::byte> memory, Findings* findings);

}  // namespace lockstep::gpu
