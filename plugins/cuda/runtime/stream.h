#pragma once

#include <lockstep/plugin/platform.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/driver.h"

namespace lockstep::gpu {

/// The order in which a device works, the copies between it and the host, and every wait for it.
class Stream {
 public:
  using Clock = std::chrono::steady_clock;

  /// A connection to other ranks, on which queued work may depend.
  class Dependency {
   public:
    virtual ~Dependency() = default;
    /// Throws CommError if it has failed.
    virtual void check() const = 0;
    virtual bool allows_graphs() const = 0;
  };

  /// Marks a stretch in which the host may be held up by the device, for those that keep deadlines.
  class Blocking {
   public:
    explicit Blocking(Stream& stream);
    Blocking(const Blocking&) = delete;
    Blocking& operator=(const Blocking&) = delete;
    ~Blocking() { --stream_.blockers_; }

   private:
    Stream& stream_;
  };

  explicit Stream(std::unique_ptr<Driver> driver);
  ~Stream();

  Driver& driver() const { return *driver_; }

  /// It waits only if the device is a whole ring of pinned memory behind.
  void upload(std::byte* to, std::span<const std::byte> from);
  std::unique_ptr<Download> start_download(const std::byte* from, size_t bytes);
  void download(std::span<std::byte> to, const std::byte* from);

  /// These throw if a dependency has failed, since the results are then wrong.
  void wait(Event& event);
  void synchronize() { wait(*driver_->record()); }
  /// Waits whatever has failed. Returns false if the device may still be using its memory.
  bool settle() noexcept;
  void check_dependencies() const;

  void add(const Dependency& dependency);
  void remove(const Dependency& dependency);
  bool allows_graphs() const;
  /// How long the host has been held up by now.
  Clock::duration blocked_for() const;

 private:
  class PendingDownload;

  static constexpr size_t kSegmentBytes = 4 << 20;

  struct Segment {
    std::shared_ptr<std::byte> memory;
    std::unique_ptr<Event> last_use;
  };

  std::span<std::byte> take_pinned(size_t bytes);

  std::unique_ptr<Driver> driver_;
  std::atomic<int> blockers_ = 0;
  std::atomic<Clock::time_point> blocked_since_;
  std::atomic<bool> is_stuck_ = false;

  std::mutex ring_mutex_;
  std::array<Segment, 8> ring_;
  size_t segment_ = 0;
  size_t used_bytes_ = 0;

  mutable std::mutex mutex_;
  std::vector<const Dependency*> dependencies_;
  std::multimap<size_t, std::shared_ptr<std::byte>> spare_buffers_;  // Pinned, by their size.
};

}  // namespace lockstep::gpu
