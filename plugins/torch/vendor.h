#pragma once

#include <c10/core/DeviceType.h>
#include <lockstep/plugin/backend.h>

namespace at {
class Tensor;
}

namespace lockstep::aten {

class Accelerator;
struct ProcessGroup;

/// torch's own Gloo. It works beside every device, through host memory.
inline constexpr const char* kGloo = "torch-gloo";

/// All that differs between the kinds of device.
struct Vendor {
  const char* platform = nullptr;
  c10::DeviceType device_type = c10::DeviceType::CPU;
  /// Whether its kernels return float32 for a product of bfloat16. If not, operands are widened.
  bool has_wide_products = false;

  /// Its own collectives, and how the members of a group connect them.
  const char* backend = kGloo;
  ProcessGroup (*connect)(const BackendRequest&, const Accelerator&) = nullptr;

  /// A tensor on device memory that it doesn't own, if at::from_blob() cannot make one.
  at::Tensor (*borrow)(const TensorView&) = nullptr;
};

/// Each file in vendors/ defines it, and makes one module with the common code.
const Vendor& vendor();

}  // namespace lockstep::aten
