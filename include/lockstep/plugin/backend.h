#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "lockstep/error.h"
#include "lockstep/export.h"
#include "lockstep/plugin/store.h"
#include "lockstep/tensor.h"

namespace lockstep {

enum class ReduceOp : uint8_t { kSum, kMin, kMax, kProduct };

/// The communicator of one group. Lists hold one view per member, in rank order, and `root` and
/// `peer` are ranks in the group. Views may be strided or empty, and shares uneven. What one member
/// sends has the dtype and shape of the view that receives it. Calls come one at a time.
class LOCKSTEP_API Backend {
 public:
  using Views = std::span<const TensorView>;

  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// `input` may be `output` itself.
  virtual void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) = 0;
  /// Member i gets the reduction of everybody's `inputs[i]`.
  virtual void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) = 0;
  /// `input` may be `outputs[rank()]` itself.
  virtual void all_gather(Views outputs, const TensorView& input) = 0;
  /// `outputs` is empty except on the root.
  virtual void gather(Views outputs, const TensorView& input, int root) = 0;
  /// `inputs[i]` goes to member i, and `outputs[i]` comes from it.
  virtual void all_to_all(Views outputs, Views inputs) = 0;
  virtual void broadcast(const TensorView& tensor, int root) = 0;
  virtual void barrier() = 0;
  /// May wait until the peer has called recv().
  virtual void send(const TensorView& tensor, int peer) = 0;
  virtual void recv(const TensorView& tensor, int peer) = 0;

  /// Called from another thread when the job fails or the group is closed. Makes a blocked call
  /// throw, and must not block itself.
  virtual void abort() noexcept = 0;

  /// Every backend takes views of host memory. One for a device takes that device's too, and has
  /// the two methods below.
  virtual Device device() const { return {}; }
  /// Memory of the device, which may outlive the backend, or be dropped while queued work uses it.
  virtual std::shared_ptr<void> allocate(size_t /*bytes*/) {
    throw InvalidArgument("this backend has no device memory");
  }
  /// A call on the device's memory is only queued, in order with the platform's work. This waits
  /// for all such calls, and throws if one has failed.
  virtual void synchronize() {}
};

/// Every backend is given "buffer_size", in bytes. It must refuse other keys that it doesn't know.
using BackendOptions = std::map<std::string, std::string>;

/// What a backend is made from. All members make theirs at the same time.
struct BackendRequest {
  std::string name;
  /// Its keys belong to this communicator alone, and its waits end when the job fails.
  std::shared_ptr<Store> store;
  int rank = 0;
  int size = 1;
  BackendOptions options;
  /// How long a call may wait for a living peer.
  std::chrono::duration<double> timeout{};
  /// The numeric IP address at which the other members reach this one.
  std::string address = "127.0.0.1";
};

/// How a platform supplies its backends. Returns null for a name that is not its own.
using BackendFactory = std::function<std::unique_ptr<Backend>(const BackendRequest&)>;

}  // namespace lockstep
