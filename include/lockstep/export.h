#pragma once

// Everything else in the libraries is hidden.
#define LOCKSTEP_API __attribute__((visibility("default")))
// For a class that would otherwise be exported with the one that it is nested in.
#define LOCKSTEP_HIDDEN __attribute__((visibility("hidden")))

// For arithmetic that a CUDA kernel shares with the host.
#ifdef __CUDACC__
#define LOCKSTEP_PORTABLE __host__ __device__
#else
#define LOCKSTEP_PORTABLE
#endif
