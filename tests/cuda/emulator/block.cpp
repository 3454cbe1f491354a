#include "cuda/emulator/block.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/emulator/tensor_core.h"

namespace lockstep::gpu::emulator {
namespace {

constexpr int kMaxThreads = 1024;

[[noreturn]] void fail_at(const std::string& what, const Site& site) {
  throw EngineError(std::string(site.file_name()) + ":" + std::to_string(site.line()) + ": " +
                    what);
}

// Different rows that lie a multiple of 128 bytes apart are read one after another.
int count_passes(const void* const (&rows)[8]) {
  std::array<int, 8> in_banks{};
  for (const void* const* row = rows; row < rows + 8; ++row)
    if (std::find(rows, row, *row) == row) ++in_banks[std::bit_cast<uintptr_t>(*row) / 16 % 8];
  return std::ranges::max(in_banks);
}

#if defined(__x86_64__) && !defined(__clang__)
[[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#endif
void multiply_tiles(float (&sums)[16][8], const uint16_t (&a)[16][16], const uint16_t (&b)[8][16]) {
  tensor_core::Factors columns[8];
  for (int c = 0; c < 8; ++c) columns[c] = tensor_core::Factors(b[c]);
  for (int r = 0; r < 16; ++r) {
    const tensor_core::Factors row(a[r]);
    for (int c = 0; c < 8; ++c) sums[r][c] = tensor_core::step(sums[r][c], row, columns[c]);
  }
}

}  // namespace

Block::Block(Settings settings) : settings_(std::move(settings)) {}

void Block::run_grid(Entry entry, const Grid& grid, const void* argument) {
  if (grid.blocks < 1 || grid.blocks > INT32_MAX || grid.threads < 1 ||
      grid.threads > kMaxThreads || grid.threads % kLanes != 0 ||
      grid.shared_bytes > (settings_.is_hopper ? kHopperSharedBytes : kMaxSharedBytes)) {
    throw EngineError("not every device takes this grid");
  }
  if (std::ssize(threads_) < grid.threads) threads_.resize(grid.threads);
  current_ = this;
  entry_ = entry;
  argument_ = argument;
  grid_ = grid;
  for (int64_t i = 0; i < grid.blocks; ++i) {
    index_ = static_cast<int>(in_order(i, grid.blocks));
    run_block();
  }
}

void Block::run_block() {
  std::memset(shared_->bytes, kPoison, grid_.shared_bytes);
  for (int i = 0; i < grid_.threads; ++i) {
    threads_[i].index = i;
    threads_[i].fiber.start(run_thread, i);
    threads_[i].copies.clear();
    threads_[i].committed_groups = 0;
    threads_[i].products.clear();
    threads_[i].committed_products = 0;
  }
  has_awaited_previous_ = false;
  const int warps = grid_.threads / kLanes;
  do {
    for (int i = 0; i < warps; ++i) run_warp(&threads_[in_order(i, warps) * kLanes]);
    while (run_ready_warps()) {
    }
  } while (common_state(threads_.data(), warps, kLanes) == Thread::State::kAtBarrier);
  if (threads_[0].state == Thread::State::kAtPhase)
    fail_at("every warp waits here for ever", threads_[0].site);
  if (!has_awaited_previous_) throw EngineError("a block has not awaited the previous kernel");
  copy_engine_.end_block();
}

// Those whose phase has ended. Returns whether there were any.
bool Block::run_ready_warps() {
  bool has_run = false;
  for (int i = 0, warps = grid_.threads / kLanes; i < warps; ++i) {
    Thread* lanes = &threads_[in_order(i, warps) * kLanes];
    while (lanes->state == Thread::State::kAtPhase &&
           copy_engine_.has_ended(lanes->awaited_barrier, lanes->awaited_parity)) {
      run_warp(lanes);
      has_run = true;
    }
  }
  return has_run;
}

void Block::run_thread() {
  Block& block = current();
  try {
    block.entry_(block.argument_);
  } catch (...) {
    block.error_ = std::current_exception();
  }
  block.stop(Thread::State::kDone, Site::current());
}

// Until the warp is at a barrier, or done.
void Block::run_warp(Thread* lanes) {
  while (true) {
    for (int i = 0; i < kLanes; ++i) {
      running_ = &lanes[in_order(i, kLanes)];
      running_->fiber.resume();
      if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    }
    if (common_state(lanes, kLanes, 1) != Thread::State::kAtWarpOperation) return;
    lanes->operation(lanes);
  }
}

// The state that all these threads must share.
Thread::State Block::common_state(const Thread* threads, int count, int step) const {
  for (int i = 1; i < count; ++i) {
    const Thread& other = threads[i * step];
    if (other.state == threads->state && other.site.line() == threads->site.line() &&
        other.site.column() == threads->site.column()) {
      continue;
    }
    const bool is_first_done = threads->state == Thread::State::kDone;
    const Thread& waiting = is_first_done ? other : *threads;
    const Thread& absent = is_first_done ? *threads : other;
    fail_at("in block " + std::to_string(index_) + ", thread " + std::to_string(waiting.index) +
                " waits here, but thread " + std::to_string(absent.index) +
                (absent.state == Thread::State::kDone
                     ? " has returned"
                     : " at line " + std::to_string(absent.site.line())),
            waiting.site);
  }
  return threads->state;
}

std::byte* Block::shared(size_t bytes, const Site& site) {
  if (bytes > grid_.shared_bytes) fail_at("too little shared memory", site);
  return shared_->bytes;
}

void Block::check_shared_vector(const void* pointer, const Site& site) const {
  const size_t offset = std::bit_cast<uintptr_t>(pointer) - std::bit_cast<uintptr_t>(shared_.get());
  if (offset >= grid_.shared_bytes || offset + 16 > grid_.shared_bytes || offset % 16 != 0)
    fail_at("not 16 aligned bytes of shared memory", site);
}

void Block::start_copy(void* shared, const void* global, int bytes, const Site& site) {
  check_shared_vector(shared, site);
  if (global == nullptr || std::bit_cast<uintptr_t>(global) % 16 != 0 || bytes < 0 || bytes > 16)
    fail_at("not an aligned source of up to 16 bytes", site);
  std::memset(shared, kPoison, 16);
  running_->copies.push_back({shared, global, bytes, running_->committed_groups});
  counts_.copied_bytes += bytes;
}

void Block::finish_copies(int pending_groups) {
  std::vector<Thread::Copy>& copies = running_->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending_groups < running_->committed_groups;
       ++copy) {
    if (copy->bytes == 16) {
      std::memcpy(copy->to, copy->from, 16);
      continue;
    }
    std::memset(copy->to, 0, 16);
    if (copy->bytes > 0) std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void Block::start_box(const BoxCopy& copy, const void* barrier, const Site& site) {
  check_shared_vector(copy.to + copy.bytes() - 16, site);
  if ((copy.to - shared_->bytes) % 1024 != 0) fail_at("not the start of a panel", site);
  std::memset(copy.to, kPoison, copy.bytes());
  copy_engine_.start(copy, barrier);
}

void Block::wait_phase(const void* barrier, int parity, const Site& site) {
  running_->awaited_barrier = barrier;
  running_->awaited_parity = parity;
  stop(Thread::State::kAtPhase, site);
}

void Shuffle::run(Thread* lanes) {
  for (int i = 0; i < kLanes; ++i) {
    auto& lane = lanes[i].as<Shuffle>();
    lane.result = lanes[lane.source & (kLanes - 1)].as<Shuffle>().value;
  }
}

void Ballot::run(Thread* lanes) {
  uint32_t votes = 0;
  for (int i = 0; i < kLanes; ++i) votes |= uint32_t{lanes[i].as<Ballot>().vote} << i;
  for (int i = 0; i < kLanes; ++i) lanes[i].as<Ballot>().result = votes;
}

void MatrixLoad::run(Thread* lanes) {
  Counts& counts = Block::current().counts();
  ++counts.matrix_loads;
  const bool is_transposed = lanes->as<MatrixLoad>().is_transposed;
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t elements[8][8];
    const void* rows[8];
    for (int r = 0; r < 8; ++r) {
      rows[r] = lanes[8 * matrix + r].as<MatrixLoad>().row;
      std::memcpy(elements[r], rows[r], 16);
    }
    counts.bank_conflicts += count_passes(rows) - 1;
    for (int i = 0; i < kLanes; ++i) {
      const int r = i / 4;
      const int k = i % 4 * 2;
      const uint32_t low = is_transposed ? elements[k][r] : elements[r][k];
      const uint32_t high = is_transposed ? elements[k + 1][r] : elements[r][k + 1];
      lanes[i].as<MatrixLoad>().out[matrix] = low | high << 16;
    }
  }
}

void place_held(uint16_t (&a)[16][16], int lane, const uint32_t* held) {
  for (int j = 0; j < 4; ++j)
    std::memcpy(&a[lane / 4 + j % 2 * 8][lane % 4 * 2 + j / 2 * 8], &held[j], 4);
}

void take_step(float* const (&sums)[kLanes], const uint16_t (&a)[16][16],
               const uint16_t (&b)[8][16]) {
  Block& block = Block::current();
  ++block.counts().mmas;
  float tile[16][8];
  const auto in_tile = [&](int i) -> float& {
    return tile[i / 16 + i % 4 / 2 * 8][i / 4 % 4 * 2 + i % 2];
  };
  for (int i = 0; i < 4 * kLanes; ++i) in_tile(i) = sums[i / 4][i % 4];
  multiply_tiles(tile, a, b);
  const auto& distort = block.settings().distort;
  for (int i = 0; i < 4 * kLanes; ++i)
    sums[i / 4][i % 4] = distort ? distort(in_tile(i), block.grid()) : in_tile(i);
}

void Mma::run(Thread* lanes) {
  uint16_t a[16][16];
  uint16_t b[8][16];
  float* sums[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const Mma& lane = lanes[i].as<Mma>();
    place_held(a, i, lane.a);
    for (int j = 0; j < 2; ++j) std::memcpy(&b[i / 4][i % 4 * 2 + j * 8], &lane.b[j], 4);
    sums[i] = lane.sums;
  }
  take_step(sums, a, b);
}

}  // namespace lockstep::gpu::emulator
