#include "cuda/emulator/driver.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "peers/store_link.h"

namespace lockstep::gpu::emulator {
namespace {

constexpr size_t kPageBytes = 64 << 10;
constexpr size_t kPoisonBytes = 4 << 20;

// The addresses that a device can reach, of all devices in the process.
class Reachable {
 public:
  static Reachable& all() {
    static auto& instance = *new Reachable;  // A driver may outlive the statics.
    return instance;
  }

  void add(const void* start, size_t bytes) {
    const std::lock_guard lock(mutex_);
    sizes_[static_cast<const std::byte*>(start)] = bytes;
  }

  void remove(const void* start) {
    const std::lock_guard lock(mutex_);
    sizes_.erase(static_cast<const std::byte*>(start));
  }

  bool has(const void* start, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto* first = static_cast<const std::byte*>(start);
    const auto after = sizes_.upper_bound(first);
    if (after == sizes_.begin()) return false;
    return first + bytes <= std::prev(after)->first + std::prev(after)->second;
  }

 private:
  std::mutex mutex_;
  std::map<const std::byte*, size_t> sizes_;
};

void* map_nothing(void* start, size_t bytes) {
  const int place = start != nullptr ? MAP_FIXED : 0;
  return ::mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | place, -1,
                0);
}

// As NCCL's, its exchanges are part of the stream, which goes on with wrong bytes after a failure.
class QueuedLink final : public Link {
 public:
  QueuedLink(EmulatedDriver& driver, const BackendRequest& request)
      : driver_(driver), state_(std::make_shared<State>(request)) {}

  bool is_queued() const override { return true; }

  void exchange(Messages sent, Messages received) override {
    driver_.enqueue(
        [weak = std::weak_ptr(state_), outgoing = std::vector(sent.begin(), sent.end()),
         incoming = std::vector(received.begin(), received.end())] {
          const std::shared_ptr<State> state = weak.lock();
          if (!state) throw EngineError("a graph has outlived its communicator");
          try {
            if (!state->has_failed) state->link.exchange(outgoing, incoming);
          } catch (const CommError& error) {
            state->cause = error.what();
            state->has_failed = true;
          }
        },
        /*is_urgent=*/true);
  }

  std::optional<std::string> failure() override {
    return state_->has_failed ? std::optional(state_->cause) : std::nullopt;
  }

  void abort() noexcept override { state_->link.abort(); }

 private:
  struct State {
    explicit State(const BackendRequest& request) : link(request) {}

    StoreLink link;
    std::string cause;
    std::atomic<bool> has_failed = false;
  };

  EmulatedDriver& driver_;
  std::shared_ptr<State> state_;
};

}  // namespace

// Its clock counts steps of the tensor cores, so that what is "faster" never varies.
class EmulatedDriver::EmulatedEvent final : public Event {
 public:
  explicit EmulatedEvent(EmulatedDriver& driver)
      : driver_(driver),
        graphs_before_(driver.launched_graphs_),
        place_(driver.queue_.push(
            [time = time_, &driver] { *time = driver.counts().mmas + ++driver.ticks_; })) {}

  bool is_reached() override { return driver_.queue_.has_reached(place_); }

  bool wait_for(std::chrono::microseconds limit) override {
    if (driver_.capturing_ != nullptr) throw EngineError("a wait during a capture");
    if (!std::exchange(was_awaited_, true))
      driver_.log("wait " + std::to_string(driver_.launched_graphs_ - graphs_before_));
    return driver_.queue_.run_to(place_, limit);
  }

  double seconds_since(const Event& earlier) const override {
    return 1e-9 * static_cast<double>(*time_ - *static_cast<const EmulatedEvent&>(earlier).time_);
  }

 private:
  EmulatedDriver& driver_;
  int64_t graphs_before_;
  std::shared_ptr<uint64_t> time_ = std::make_shared<uint64_t>();
  uint64_t place_;
  bool was_awaited_ = false;
};

class EmulatedDriver::EmulatedGraph final : public Graph {
 public:
  explicit EmulatedGraph(EmulatedDriver& driver) : driver_(driver) {}

  void launch() override {
    driver_.log("graph " + std::to_string(kernels));
    ++driver_.launched_graphs_;
    for (const auto& [task, is_urgent] : tasks) driver_.enqueue(task, is_urgent);
  }

  std::vector<std::pair<std::function<void()>, bool>> tasks;
  int kernels = 0;

 private:
  EmulatedDriver& driver_;
};

EmulatedDriver::EmulatedDriver(Options options)
    : options_(std::move(options)),
      properties_{.name = "emulator",
                  .kernel_set = "cuda-emulator",
                  .uuid = "emulator " + std::to_string(options_.index),
                  .index = options_.index,
                  .devices = options_.devices,
                  .multiprocessors = 2,
                  .is_hopper = options_.settings.is_hopper,
                  .page_bytes = kPageBytes,
                  .cache_bytes = 64 << 10,
                  .memory_bytes = size_t{2} << 30},
      poison_file_(::memfd_create("poison", MFD_CLOEXEC)),
      block_(options_.settings) {
  const std::vector poison(kPoisonBytes, std::byte{kPoison});
  if (::write(poison_file_, poison.data(), poison.size()) != std::ssize(poison))
    throw EngineError("the emulator has no memory for its poison");
}

EmulatedDriver::~EmulatedDriver() { ::close(poison_file_); }

void EmulatedDriver::log(const std::string& call) const {
  if (options_.log) options_.log(call);
}

size_t EmulatedDriver::free_memory() { return properties_.memory_bytes - mapped_bytes_; }

// A further page stays unmapped, so that running off the end shows.
std::byte* EmulatedDriver::reserve(size_t bytes) {
  void* start = map_nothing(nullptr, bytes + kPageBytes);
  if (start == MAP_FAILED) throw ModelError("the emulator is out of addresses");
  Reachable::all().add(start, bytes);
  return static_cast<std::byte*>(start);
}

void EmulatedDriver::unreserve(std::byte* start, size_t bytes) noexcept {
  Reachable::all().remove(start);
  ::munmap(start, bytes + kPageBytes);
}

// Private views of one file of poison cost nothing until they are written.
void EmulatedDriver::map(std::byte* start, size_t bytes) {
  log("map");
  if (bytes > free_memory()) throw ModelError("the emulated device is out of memory");
  for (size_t at = 0; at < bytes; at += kPoisonBytes) {
    if (::mmap(start + at, lesser(bytes - at, kPoisonBytes), PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file_, 0) == MAP_FAILED) {
      throw ModelError("the emulator's host is out of memory");
    }
  }
  mapped_bytes_ += bytes;
}

void EmulatedDriver::unmap(std::byte* start, size_t bytes) noexcept {
  map_nothing(start, bytes);
  mapped_bytes_ -= bytes;
}

std::shared_ptr<std::byte> EmulatedDriver::allocate_pinned(size_t bytes) {
  log("pin");
  auto* memory = new std::byte[bytes];
  Reachable::all().add(memory, bytes);
  return {memory, [](std::byte* pinned) {
            Reachable::all().remove(pinned);
            delete[] pinned;
          }};
}

void EmulatedDriver::enqueue(std::function<void()> task, bool is_urgent) {
  if (capturing_ != nullptr) {
    capturing_->tasks.emplace_back(std::move(task), is_urgent);
  } else {
    queue_.push(std::move(task), is_urgent);
  }
}

void EmulatedDriver::copy(void* to, const void* from, size_t bytes) {
  if (!Reachable::all().has(to, bytes) || !Reachable::all().has(from, bytes))
    throw EngineError("a copy of pageable memory would wait for the device");
  enqueue([=] { std::memcpy(to, from, bytes); });
}

void EmulatedDriver::launch(const void* kernel, const Grid& grid,
                            std::span<const std::byte> argument) {
  if (capturing_ != nullptr) {
    ++capturing_->kernels;
  } else {
    log("kernel");
  }
  // No argument needs more alignment than a map.
  std::vector<BoxMap> bytes(ceil_div(argument.size(), sizeof(BoxMap)));
  std::memcpy(bytes.data(), argument.data(), argument.size());
  enqueue([=, this] {
    block_.run_grid(reinterpret_cast<Block::Entry>(const_cast<void*>(kernel)), grid, bytes.data());
  });
}

std::unique_ptr<Event> EmulatedDriver::record() {
  if (capturing_ != nullptr) throw EngineError("an event during a capture");
  return std::make_unique<EmulatedEvent>(*this);
}

std::unique_ptr<Graph> EmulatedDriver::capture(const std::function<void()>& work) {
  log("capture");
  auto graph = std::make_unique<EmulatedGraph>(*this);
  capturing_ = graph.get();
  try {
    work();
  } catch (...) {
    capturing_ = nullptr;
    throw;
  }
  capturing_ = nullptr;
  return graph;
}

std::unique_ptr<Link> EmulatedDriver::connect(const BackendRequest& request) {
  return std::make_unique<QueuedLink>(*this, request);
}

}  // namespace lockstep::gpu::emulator
