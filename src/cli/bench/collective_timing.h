#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "cli/common/stopwatch.h"

/// How `bench comm` times a collective. It stands alone, so that bench/mpi_collectives.cpp can time
/// Open MPI with the same code.
namespace lockstep::cli {

enum class Collective { kAllReduce, kAllGather };

/// The median microseconds of a call on `bytes` of float32 from each rank. Before each call the
/// input is rewritten, so that no cache holds it from the last one, and the ranks meet in a
/// barrier.
///
/// `ranks` has rank(), size(), barrier(), and prepare(collective, input, output), which returns the
/// call.
template <typename Ranks>
double time_collective(Ranks& ranks, Collective collective, int64_t bytes) {
  const bool gathers = collective == Collective::kAllGather;
  std::vector<float> input(bytes / sizeof(float));
  std::vector<float> output(input.size() * (gathers ? ranks.size() : 1));
  const auto call = ranks.prepare(collective, input, output);

  const int calls = static_cast<int>(std::clamp<int64_t>((int64_t{256} << 20) / bytes, 20, 2000));
  const int warm_up = calls / 5;
  std::vector<double> microseconds;
  for (int i = 0; i < warm_up + calls; ++i) {
    std::ranges::fill(input, static_cast<float>(i));
    ranks.barrier();
    const Stopwatch stopwatch;
    call();
    if (i >= warm_up) microseconds.push_back(stopwatch.seconds() * 1e6);
    const auto expected = static_cast<float>(gathers ? i : i * ranks.size());
    if (output.front() != expected || output.back() != expected) {
      throw std::runtime_error("a collective gave a wrong result");
    }
  }
  std::ranges::sort(microseconds);
  return microseconds[microseconds.size() / 2];
}

}  // namespace lockstep::cli
