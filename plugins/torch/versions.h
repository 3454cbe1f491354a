#pragma once

// All that differs between the versions of torch, which docs/reference/torch-plugin.md lists.

#include <torch/version.h>

#include <chrono>
#include <string>
#include <vector>

static_assert(TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211, "torch 2.11 is the oldest");

// ProcessGroupGloo.hpp includes Gloo's headers, which not every wheel has, though it only keeps
// pointers to their types. The build supplies empty headers, and these declarations take their
// place. No code is made from them.
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport

namespace rendezvous {

// The base of a class that only torch itself constructs.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};

}  // namespace rendezvous
}  // namespace gloo

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#if defined(USE_C10D_NCCL)
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace lockstep::aten {
using ProcessGroupNccl = c10d::ProcessGroupNCCL;
/// Whether to give it communicators that never block. This one has run only with those that do.
inline constexpr bool kNcclCanPoll = false;
}  // namespace lockstep::aten
#else  // By 2.16 a rewrite has taken its place.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace lockstep::aten {
using ProcessGroupNccl = c10d::nccl2::ProcessGroupNCCL;
inline constexpr bool kNcclCanPoll = true;
}  // namespace lockstep::aten
#endif
#endif
