#pragma once

#include <atomic>
#include <map>

#include "cuda/emulator/block.h"
#include "cuda/emulator/queue.h"

namespace lockstep::gpu::emulator {

/// A GPU on the CPU, made to show the mistakes that otherwise only a device would:
/// - Work runs late, and a graph replays the arguments that it captured.
/// - New memory is poisoned, and touching unmapped memory ends the process.
/// - A copy from or to pageable memory, and a wait during a capture, are errors.
class EmulatedDriver final : public Driver {
 public:
  struct Options {
    Settings settings;
    int index = 0;
    int devices = 8;
    /// Is told of each call that costs a device time: "kernel", "graph N" with its kernels,
    /// "capture", "map", "pin", and "wait N" with the graphs that are queued past its event.
    std::function<void(const std::string&)> log;
  };

  explicit EmulatedDriver(Options options);
  ~EmulatedDriver() override;

  /// The stream must be idle.
  const Counts& counts() { return block_.counts(); }
  void set_library(std::unique_ptr<Library> library) { library_ = std::move(library); }
  /// Queues work for the host, or adds it to the graph that is being captured.
  void enqueue(std::function<void()> task, bool is_urgent = false);

  const Properties& properties() const override { return properties_; }
  size_t free_memory() override;
  BoxMap map_boxes(const BoxedArray& array) const override { return encode_map(array); }
  std::byte* reserve(size_t bytes) override;
  void unreserve(std::byte* start, size_t bytes) noexcept override;
  void map(std::byte* start, size_t bytes) override;
  void unmap(std::byte* start, size_t bytes) noexcept override;
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void launch(const void* kernel, const Grid& grid, std::span<const std::byte> argument) override;
  std::unique_ptr<Event> record() override;
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override;
  Library* library() override { return library_.get(); }
  std::unique_ptr<Link> connect(const BackendRequest& request) override;

 private:
  class EmulatedEvent;
  class EmulatedGraph;

  void log(const std::string& call) const;

  Options options_;
  Properties properties_;
  int poison_file_;
  std::atomic<size_t> mapped_bytes_ = 0;
  std::atomic<int64_t> launched_graphs_ = 0;
  uint64_t ticks_ = 0;  // The events that were reached, so that no two have one time.
  EmulatedGraph* capturing_ = nullptr;
  std::unique_ptr<Library> library_;
  Block block_;
  Queue queue_;
};

}  // namespace lockstep::gpu::emulator
