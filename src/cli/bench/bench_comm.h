#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::cli {

struct BenchCommOptions {
  int ranks = 2;
  std::string backend = "auto";
  std::vector<int64_t> bytes;  ///< From each rank. Empty for 4 KiB to 16 MiB.
  bool external_launcher = false;
  bool json = false;
};

/// Times all-reduce and all-gather between processes. Returns an exit status, or throws.
int bench_comm(BenchCommOptions options);

}  // namespace lockstep::cli
