#pragma once

// Runs a kernel on the CPU. Blocks run one after another, and a block's threads are fibers. The
// schedule is as unkind as a device's may be, so that a missing barrier or wait gives wrong bits
// every time:
// - A warp runs on to its next block barrier before another starts, and a lane to its next warp
//   operation. Tests run both ways of Settings::is_reversed.
// - An asynchronous copy poisons its target at once, and arrives only when it is waited for.
// - Shared memory starts poisoned.
// It throws if threads meet at different places or wait for ever, if a block does not await the
// previous kernel, or if an address is not one that a device takes.

#include <exception>
#include <source_location>

#include "cuda/emulator/copy_engine.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/group_product.h"
#include "runtime/driver.h"

namespace lockstep::gpu::emulator {

inline constexpr int kPoison = 0xff;  ///< A NaN in each float type.

/// What kernels have done, for tests that guard their cost without a device.
struct Counts {
  uint64_t mmas = 0;
  uint64_t matrix_loads = 0;
  uint64_t bank_conflicts = 0;  ///< The extra passes that those loads take.
  uint64_t copied_bytes = 0;    ///< Read by asynchronous copies.
};

struct Settings {
  bool is_reversed = false;  ///< Runs blocks, warps and lanes from the last to the first.
  bool is_hopper = true;
  /// Makes the tensor cores faulty: it changes each of their results.
  std::function<float(float, const Grid&)> distort;
};

using Site = std::source_location;

struct Thread {
  enum class State : uint8_t { kAtWarpOperation, kAtBarrier, kAtPhase, kDone };
  using Operation = void (*)(Thread* lanes);

  struct Copy {
    void* to;
    const void* from;
    int bytes;
    int group;
  };

  Fiber fiber;
  int index = 0;
  State state = State::kDone;
  Site site;
  Operation operation = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int committed_groups = 0;
  std::vector<GroupProduct> products;
  int committed_products = 0;
  const void* awaited_barrier = nullptr;
  int awaited_parity = 0;

  void start(GroupProduct product) {
    product.commit = committed_products;
    products.push_back(product);
  }

  template <typename T>
  T& as() const {
    return *static_cast<T*>(operands);
  }
};

/// A multiprocessor, and the block that is on it.
class Block {
 public:
  using Entry = void (*)(const void* argument);

  explicit Block(Settings settings);

  /// The one whose kernel this thread is in.
  static Block& current() { return *current_; }

  void run_grid(Entry entry, const Grid& grid, const void* argument);

  const Settings& settings() const { return settings_; }
  Counts& counts() { return counts_; }
  const Grid& grid() const { return grid_; }
  int index() const { return index_; }
  Thread& thread() { return *running_; }
  std::byte* shared(size_t bytes, const Site& site);
  void check_shared_vector(const void* pointer, const Site& site) const;

  /// Returns when `operation` has run once for the whole warp.
  void meet_warp(Thread::Operation operation, void* operands, const Site& site) {
    running_->operation = operation;
    running_->operands = operands;
    stop(Thread::State::kAtWarpOperation, site);
  }

  void meet_block(const Site& site) { stop(Thread::State::kAtBarrier, site); }

  void start_copy(void* shared, const void* global, int bytes, const Site& site);
  void finish_copies(int pending_groups);

  CopyEngine& copy_engine() { return copy_engine_; }
  void start_box(const BoxCopy& copy, const void* barrier, const Site& site);
  void wait_phase(const void* barrier, int parity, const Site& site);
  void note_wait_for_previous() { has_awaited_previous_ = true; }

 private:
  struct alignas(1024) SharedMemory {
    std::byte bytes[kHopperSharedBytes];
  };

  static void run_thread();

  void stop(Thread::State state, const Site& site) {
    running_->state = state;
    running_->site = site;
    running_->fiber.suspend();
  }

  void run_block();
  bool run_ready_warps();
  void run_warp(Thread* lanes);
  Thread::State common_state(const Thread* threads, int count, int step) const;
  int64_t in_order(int64_t i, int64_t count) const {
    return settings_.is_reversed ? count - 1 - i : i;
  }

  // Any other model makes each use in a plugin a call.
  [[gnu::tls_model("initial-exec")]] static inline thread_local Block* current_ = nullptr;

  Settings settings_;
  Counts counts_;
  CopyEngine copy_engine_{counts_.copied_bytes};
  bool has_awaited_previous_ = false;
  std::unique_ptr<SharedMemory> shared_ = std::make_unique<SharedMemory>();
  std::vector<Thread> threads_;
  Entry entry_ = nullptr;
  const void* argument_ = nullptr;
  Grid grid_;
  int index_ = 0;
  Thread* running_ = nullptr;
  std::exception_ptr error_;
};

/// The operations of a whole warp, each with one lane's operands.

struct Shuffle {
  uint64_t value;
  int source;
  uint64_t result;

  static void run(Thread* lanes);
};

struct Ballot {
  bool vote;
  uint32_t result;

  static void run(Thread* lanes);
};

struct MatrixLoad {
  uint32_t* out;
  const void* row;
  bool is_transposed;

  static void run(Thread* lanes);
};

/// Puts a lane's part of a tile where mma() has it.
void place_held(uint16_t (&a)[16][16], int lane, const uint32_t* held);
/// What mma() does, to each lane's four sums.
void take_step(float* const (&sums)[kLanes], const uint16_t (&a)[16][16],
               const uint16_t (&b)[8][16]);

struct Mma {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];

  static void run(Thread* lanes);
};

}  // namespace lockstep::gpu::emulator
