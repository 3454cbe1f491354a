#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/comm/world.h"
#include "lockstep/export.h"
#include "lockstep/plugin/backend.h"
#include "lockstep/tensor.h"

namespace lockstep::comm {

/// A row-major tensor. Copies share the memory.
class LOCKSTEP_API Tensor : public TensorView {
 public:
  Tensor() = default;
  /// In host memory. The content is not initialised.
  static Tensor empty(Dtype dtype, const Shape& shape);
  /// The same in the memory of the backend's device, which may be the host.
  static Tensor empty(Dtype dtype, const Shape& shape, Backend& backend);

 private:
  std::shared_ptr<void> memory_;
};

using TensorDict = std::map<std::string, Tensor>;
using TensorViewDict = std::map<std::string, TensorView>;

struct GroupOptions {
  /// "shm", "gloo", "auto" (shm within a host and gloo between hosts), or a name that
  /// `create_backend` or a plugin knows.
  std::string backend = "auto";
  /// Host backends know "buffer_size": the bytes of staging memory per member.
  BackendOptions backend_options;
  /// The platform's hook. It is asked first for every name but the three above.
  BackendFactory create_backend;
};

/// The built-in backends and those of the plugins. Loads every plugin.
LOCKSTEP_API std::vector<std::string> known_backends();

/// Some ranks that make the same calls in the same order, from one thread at a time.
///
/// `src` and `dst` are ranks in the group, and dimensions lie in [-ndim, ndim). A list of sizes has
/// one extent per member. A wrong argument throws InvalidArgument and sends nothing. A peer that is
/// dead, late or makes another call gives CommError, and so does every later call.
///
/// On a device's backend, tensors may be in that device's memory, and results lie where inputs do.
class LOCKSTEP_API Group {
 public:
  using Sizes = std::span<const int64_t>;

  /// Called by all of `ranks`. Any two ranks make the groups and queues that they share in one
  /// order.
  Group(World& world, const std::vector<int>& ranks, const std::string& name,
        const GroupOptions& options = {});
  /// A group with a world of its own, unrelated to any other in the process.
  static Group stateless(WorldOptions world, const GroupOptions& options = {});
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  ~Group();

  int rank() const;
  int size() const;
  /// The members' ranks in the world.
  const std::vector<int>& ranks() const;
  const std::string& name() const;

  /// The same collectives into the caller's memory, without allocating or waiting for a device.
  /// They are numbered, checked and recorded like the others. The reference lasts as long as the
  /// group, also when suspended.
  Backend& backend();
  /// Such as "shm" or "nccl".
  std::string backend_name() const;
  /// Another group of the same members, who all make this call.
  Group sibling(const std::string& name, const GroupOptions& options) const;

  Tensor all_reduce(const TensorView& input, ReduceOp op = ReduceOp::kSum);
  /// Without `sizes`, all inputs have one shape.
  Tensor all_gather(const TensorView& input, int dim = -1, Sizes sizes = {});
  /// Returns nothing except on `dst`.
  std::optional<Tensor> gather(const TensorView& input, int dst = 0, int dim = -1,
                               Sizes sizes = {});
  /// Without `sizes`, the first (extent mod size()) shares are one longer.
  Tensor reduce_scatter(const TensorView& input, int dim = -1, ReduceOp op = ReduceOp::kSum,
                        Sizes sizes = {});
  /// Cuts the input along `scatter_dim` as reduce_scatter() does, sends piece i to member i, and
  /// joins what arrives along `gather_dim`. `gather_sizes`, if given, is checked.
  Tensor all_to_all(const TensorView& input, int scatter_dim = 0, int gather_dim = -1,
                    Sizes scatter_sizes = {}, Sizes gather_sizes = {});
  /// In place.
  void broadcast(const TensorView& tensor, int src = 0);
  void barrier();
  /// Waits for the matching recv().
  void send(const TensorView& tensor, int dst);
  void recv(const TensorView& tensor, int src);

  /// Byte strings, whose lengths the receivers need not know. A broadcast reads its argument on
  /// `src` alone, and a gather returns an empty list except on `dst`.
  std::string broadcast_bytes(std::string_view bytes, int src = 0);
  std::vector<std::string> all_gather_bytes(std::string_view bytes);
  std::vector<std::string> gather_bytes(std::string_view bytes, int dst = 0);
  void send_bytes(std::string_view bytes, int dst);
  std::string recv_bytes(int src);

  /// Named tensors in host memory, whose names, dtypes and shapes the receivers need not know.
  TensorDict broadcast_tensors(const TensorViewDict& tensors, int src = 0);
  std::vector<TensorDict> gather_tensors(const TensorViewDict& tensors, int dst = 0);
  void send_tensors(const TensorViewDict& tensors, int dst);
  TensorDict recv_tensors(int src);

  /// The last few calls, oldest first, one a line. They are also logged when a call fails.
  std::string recent_calls() const;

  /// Wakes a thread that waits in a call. Never waits for a peer, and may be repeated.
  void close();

  class LOCKSTEP_HIDDEN Impl;

 private:
  friend class Coordinator;
  explicit Group(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::comm
