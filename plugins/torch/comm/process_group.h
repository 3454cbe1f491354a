#pragma once

#include <lockstep/plugin/backend.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <functional>

namespace lockstep::aten {

/// A backend of c10d, with what its interface leaves to each vendor.
struct ProcessGroup {
  c10::intrusive_ptr<c10d::Backend> backend;
  /// Where its tensors must be. On the host its calls block; on a device they are queued.
  at::Device device = at::kCPU;
  /// Ends the calls that are queued. It may take a while.
  std::function<void()> abort = [] {};
  std::function<bool()> has_failed = [] { return false; };
};

ProcessGroup connect_gloo(const BackendRequest& request);

/// The job's store, as c10d wants it.
c10::intrusive_ptr<c10d::Store> adapt_store(const BackendRequest& request);

/// For c10d's own watchdog. Ours comes first, and can tell who is to blame.
inline std::chrono::milliseconds lenient_timeout(const BackendRequest& request) {
  return std::chrono::ceil<std::chrono::milliseconds>(2 * request.timeout);
}

}  // namespace lockstep::aten
