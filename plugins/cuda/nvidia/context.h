#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "nvidia/shared_library.h"

namespace lockstep::gpu {

/// What the runtime API lacks.
struct DriverApi {
  SharedLibrary library{"libcuda.so.1"};
  LOCKSTEP_IMPORT(cuGetErrorString);
  LOCKSTEP_IMPORT(cuDeviceGet);
  LOCKSTEP_IMPORT(cuDevicePrimaryCtxRetain);
  LOCKSTEP_IMPORT(cuCtxPushCurrent);
  LOCKSTEP_IMPORT(cuCtxPopCurrent);
  LOCKSTEP_IMPORT(cuMemGetAllocationGranularity);
  LOCKSTEP_IMPORT(cuMemAddressReserve);
  LOCKSTEP_IMPORT(cuMemAddressFree);
  LOCKSTEP_IMPORT(cuMemCreate);
  LOCKSTEP_IMPORT(cuMemRelease);
  LOCKSTEP_IMPORT(cuMemMap);
  LOCKSTEP_IMPORT(cuMemUnmap);
  LOCKSTEP_IMPORT(cuMemSetAccess);
  LOCKSTEP_IMPORT(cuTensorMapEncodeTiled);
};

const DriverApi& driver_api();

/// These throw ModelError if memory ran out, and EngineError for any other failure.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

/// A device's primary context, which it shares with a trainer in the same process.
class Context {
 public:
  /// Makes it the thread's for a while, and then leaves the thread's own device as it was.
  class Scope {
   public:
    explicit Scope(const Context& context) { driver_api().cuCtxPushCurrent(context.context_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      CUcontext left = nullptr;
      driver_api().cuCtxPopCurrent(&left);
    }
  };

  explicit Context(int device);

 private:
  CUcontext context_ = nullptr;
};

}  // namespace lockstep::gpu
