// Times Open MPI as `lockstep bench comm --json` times Lockstep. The arguments are sizes in bytes.
// bench/compare_comm.py builds and runs it.

#include <mpi.h>

#include <cstdio>
#include <string>

#include "cli/bench/collective_timing.h"

namespace {

using lockstep::cli::Collective;

struct Ranks {
  static int query(int (*function)(MPI_Comm, int*)) {
    int value = 0;
    function(MPI_COMM_WORLD, &value);
    return value;
  }

  static int rank() { return query(MPI_Comm_rank); }
  static int size() { return query(MPI_Comm_size); }
  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

  static auto prepare(Collective collective, const std::vector<float>& input,
                      std::vector<float>& output) {
    return [collective, &input, &output, count = static_cast<int>(input.size())] {
      if (collective == Collective::kAllGather) {
        MPI_Allgather(input.data(), count, MPI_FLOAT, output.data(), count, MPI_FLOAT,
                      MPI_COMM_WORLD);
      } else {
        MPI_Allreduce(input.data(), output.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      }
    };
  }
};

double measure(Collective collective, int64_t bytes) {
  Ranks ranks;
  double microseconds = lockstep::cli::time_collective(ranks, collective, bytes);
  MPI_Allreduce(MPI_IN_PLACE, &microseconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return microseconds;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  std::string rows;
  for (int i = 1; i < argc; ++i) {
    const int64_t bytes = std::stoll(argv[i]);
    rows += (i == 1 ? "{\"bytes\": " : ", {\"bytes\": ") + std::to_string(bytes);
    rows += ", \"all_reduce_us\": " + std::to_string(measure(Collective::kAllReduce, bytes));
    rows += ", \"all_gather_us\": " + std::to_string(measure(Collective::kAllGather, bytes)) + "}";
  }
  if (Ranks::rank() == 0) std::printf("{\"results\": [%s]}\n", rows.c_str());
  MPI_Finalize();
  return 0;
}
