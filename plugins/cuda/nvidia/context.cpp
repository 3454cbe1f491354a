#include "nvidia/context.h"

namespace lockstep::gpu {
namespace {

[[noreturn]] void fail_call(bool lacks_memory, const char* action, const char* cause) {
  const std::string text = std::string("CUDA could not ") + action + ": " + cause;
  if (lacks_memory) throw ModelError(text + "; free some, or lower gpu_memory_utilization");
  throw EngineError(text);
}

}  // namespace

const DriverApi& driver_api() {
  static const DriverApi kApi;
  return kApi;
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail_call(status == cudaErrorMemoryAllocation, action, cudaGetErrorString(status));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  driver_api().cuGetErrorString(status, &cause);
  fail_call(status == CUDA_ERROR_OUT_OF_MEMORY, action, cause != nullptr ? cause : "unknown error");
}

// It is never released: the runtime keeps its loaded kernels in it.
Context::Context(int device) {
  CUdevice handle = 0;
  check(driver_api().cuDeviceGet(&handle, device), "find the device");
  check(driver_api().cuDevicePrimaryCtxRetain(&context_, handle), "open the device");
}

}  // namespace lockstep::gpu
