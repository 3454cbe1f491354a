#include <chrono>
#include <cstring>

#include "cpu/cpu_platform.h"
#include "cpu/kernels/kernel_set.h"
#include "cpu/runtime/mapping.h"
#include "cpu/runtime/thread_team.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kBytes = size_t{1} << 30;  // Far more than any cache holds.
constexpr int kRounds = 7;

// A limit is the best that the machine does, not its median.
double fewest_seconds(ThreadTeam& team, const ThreadTeam::Job& job) {
  auto fewest = std::chrono::duration<double>::max();
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    team.run(job);
    fewest = std::min<decltype(fewest)>(fewest, std::chrono::steady_clock::now() - start);
  }
  return fewest.count();
}

}  // namespace

Roofline measure_roofline(int threads, Dtype dtype) {
  const KernelSet kernels = available_kernel_sets().back();
  const TileKernels& tiles = kernels.tiles(dtype);
  ThreadTeam team(threads);
  Mapping memory(kBytes);
  memory.commit(0, kBytes);
  std::memset(memory.data(), 0, kBytes);  // Untouched pages would all be one page of zeros.
  const size_t share = kBytes / threads / kLineBytes * kLineBytes;

  const double reading = fewest_seconds(team, [&](ThreadTeam::Member& member) {
    const auto* floats = reinterpret_cast<const float*>(memory.data() + member.index() * share);
    kernels.sum(floats, share / sizeof(float));
  });

  constexpr int64_t kLines = 128;
  constexpr int kRepeats = 30000;
  const double multiplying = fewest_seconds(team, [&](ThreadTeam::Member& member) {
    const std::byte* panel = memory.data() + member.index() * share;
    alignas(kCacheLine) float sums[kMaxTileRows * kPanelWidth];
    const Tile tile{.in = panel,
                    .in_stride = (kLines * kLaneBytes + kLineBytes) | kCacheLine,
                    .panel = panel,
                    .lines = kLines,
                    .out = sums,
                    .out_stride = kPanelWidth,
                    .prefetch = panel};
    for (int i = 0; i < kRepeats; ++i) tiles(tiles.max_rows, tile);
  });
  const auto weights =
      static_cast<double>(kLines * kLineBytes) / static_cast<double>(size_of(dtype));
  return {static_cast<double>(share * threads) / reading,
          2 * weights * tiles.max_rows * kRepeats * threads / multiplying};
}

}  // namespace lockstep::cpu
