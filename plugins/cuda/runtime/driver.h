#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "peers/link.h"
#include "runtime/library.h"

namespace lockstep::gpu {

inline constexpr int kLanes = 32;
/// What a block can have on every GPU from sm_80 on.
inline constexpr size_t kMaxSharedBytes = 99 * 1024;
inline constexpr size_t kHopperSharedBytes = 227 * 1024;

struct Grid {
  int64_t blocks = 1;
  int threads = kLanes;  ///< In each block: whole warps.
  size_t shared_bytes = 0;
};

inline constexpr int kPanelWidth = 64;

/// An array from which Hopper's copy engine takes boxes of kPanelWidth columns. What a box has
/// outside the array reads as zeros. Its start and its strides are multiples of 16 bytes.
struct BoxedArray {
  const Bf16* start = nullptr;
  int columns = 0;
  int lines = 0;
  int layers = 0;
  size_t line_bytes = 0;
  size_t layer_bytes = 0;
  int box_lines = 1;
  int box_layers = 1;
};

/// The same, as the device takes it.
struct alignas(128) BoxMap {
  std::byte opaque[128] = {};
};

/// A place in the stream.
class Event {
 public:
  virtual ~Event() = default;

  virtual bool is_reached() = 0;
  /// Returns is_reached().
  virtual bool wait_for(std::chrono::microseconds limit) = 0;
  /// Both must have been reached.
  virtual double seconds_since(const Event& earlier) const = 0;
};

/// Captured work, which is queued again with the very same arguments and addresses.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual void launch() = 0;
};

/// One device and one stream of it: all that the platform needs of CUDA. The tests have a second
/// implementation, which runs the kernels on the CPU. Running out of memory throws ModelError.
class Driver {
 public:
  struct Properties {
    std::string name;
    std::string kernel_set;
    std::string uuid;
    int index = 0;
    int devices = 0;  ///< That the process sees.
    int multiprocessors = 0;
    bool is_hopper = false;  ///< It has the primitives of kernels/hopper.h.
    size_t page_bytes = 0;
    size_t cache_bytes = 0;
    size_t memory_bytes = 0;
  };

  virtual ~Driver() = default;

  virtual const Properties& properties() const = 0;
  virtual size_t free_memory() = 0;
  virtual BoxMap map_boxes(const BoxedArray& array) const = 0;

  /// These take whole pages, and take effect at once: no queued work may use what is unmapped.
  virtual std::byte* reserve(size_t bytes) = 0;
  virtual void unreserve(std::byte* start, size_t bytes) noexcept = 0;
  virtual void map(std::byte* start, size_t bytes) = 0;
  /// Undoes exactly one map().
  virtual void unmap(std::byte* start, size_t bytes) noexcept = 0;
  /// Host memory that queued copies can use.
  virtual std::shared_ptr<std::byte> allocate_pinned(size_t bytes) = 0;

  /// The rest only queues work. A copy's ends are on any device, or pinned.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void launch(const void* kernel, const Grid& grid,
                      std::span<const std::byte> argument) = 0;
  virtual std::unique_ptr<Event> record() = 0;
  /// What `work` queues goes into the graph instead. There a kernel may start before the one ahead
  /// of it has ended; see await_previous_kernel().
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& work) = 0;

  /// Null if there is none.
  virtual Library* library() = 0;
  /// For ranks that each have a device of their own. It must not block.
  virtual std::unique_ptr<Link> connect(const BackendRequest& request) = 0;
};

}  // namespace lockstep::gpu
