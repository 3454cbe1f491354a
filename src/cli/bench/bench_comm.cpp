#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <list>

#include "base/error.h"
#include "base/json/json.h"
#include "cli/bench/bench.h"
#include "cli/bench/collective_timing.h"
#include "cli/common/exit_status.h"
#include "cli/common/stream.h"
#include "lockstep/comm/group.h"

namespace lockstep::cli {
namespace {

constexpr comm::Seconds kTimeout{60};

struct BenchCommOptions {
  int ranks = 2;
  std::string backend = "auto";
  std::vector<int64_t> bytes;  ///< From each rank. Empty for 4 KiB to 16 MiB.
  bool external_launcher = false;
  bool json = false;
};

/// Another rank: this program again, with the variables that a launcher would set.
class RankProcess {
 public:
  RankProcess(const BenchCommOptions& options, int rank, int port) {
    std::vector<std::string> words = {
        "lockstep",  "bench",         "comm",    "--external-launcher",
        "--backend", options.backend, "--bytes", fmt::to_string(fmt::join(options.bytes, ","))};
    // Of two variables with one name, the first counts.
    std::vector<std::string> variables = {fmt::format("RANK={}", rank),
                                          fmt::format("WORLD_SIZE={}", options.ranks),
                                          "LOCAL_RANK=",
                                          "LOCAL_WORLD_SIZE=",
                                          "MASTER_ADDR=127.0.0.1",
                                          fmt::format("MASTER_PORT={}", port)};
    for (char** variable = environ; *variable != nullptr; ++variable) {
      variables.emplace_back(*variable);
    }
    errno = ::posix_spawn(&pid_, "/proc/self/exe", nullptr, nullptr, pointers(words).data(),
                          pointers(variables).data());
    if (errno != 0) fail_errno("cannot start rank {}", rank);
  }
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;

  ~RankProcess() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

 private:
  static std::vector<char*> pointers(std::vector<std::string>& texts) {
    std::vector<char*> list(texts.size() + 1);
    std::ranges::transform(texts, list.begin(), [](std::string& text) { return text.data(); });
    return list;
  }

  pid_t pid_ = 0;
};

/// A group in the form that time_collective() takes.
struct Ranks {
  int rank() const { return backend.rank(); }
  int size() const { return backend.size(); }
  void barrier() const { backend.barrier(); }

  auto prepare(Collective collective, const std::vector<float>& input,
               std::vector<float>& output) const {
    const auto view_at = [&](const float* data) {
      return TensorView::contiguous(data, Dtype::kF32, {std::ssize(input)});
    };
    std::vector<TensorView> outputs;
    for (size_t at = 0; at < output.size(); at += input.size()) {
      outputs.push_back(view_at(&output[at]));
    }
    return [this, collective, outputs, view = view_at(input.data())] {
      if (collective == Collective::kAllGather) return backend.all_gather(outputs, view);
      backend.all_reduce(outputs[0], view, ReduceOp::kSum);
    };
  }

  Backend& backend;
};

/// The figure of the slowest rank.
double measure(comm::Group& group, Collective collective, int64_t bytes) {
  Ranks ranks{group.backend()};
  double microseconds = time_collective(ranks, collective, bytes);
  const TensorView view = TensorView::contiguous(&microseconds, Dtype::kF64, {1});
  group.backend().all_reduce(view, view, ReduceOp::kMax);
  return microseconds;
}

std::string table_text(const Json& report) {
  std::string text = fmt::format(
      "{} ranks on {}, median microseconds a call\n\n{:>10} {:>12} {:>12}\n",
      report["ranks"].as_int(), report["backend"].as_string(), "bytes", "all_reduce", "all_gather");
  for (const Json& row : report["results"].as_array()) {
    text += fmt::format("{:>10} {:>12.2f} {:>12.2f}\n", row["bytes"].as_int(),
                        row["all_reduce_us"].as_double(), row["all_gather_us"].as_double());
  }
  return text;
}

int run_rank(const BenchCommOptions& options, comm::WorldOptions world) {
  world.timeout = kTimeout;
  world.prefix = "bench";
  comm::Group group = comm::Group::stateless(world, {options.backend});
  Json::Array results;
  for (const int64_t bytes : options.bytes) {
    results.emplace_back(
        Json::Object{{"bytes", bytes},
                     {"all_reduce_us", measure(group, Collective::kAllReduce, bytes)},
                     {"all_gather_us", measure(group, Collective::kAllGather, bytes)}});
  }
  if (group.rank() != 0) return kExitDone;
  const Json report =
      Json::Object{{"backend", options.backend}, {"ranks", group.size()}, {"results", results}};
  write_report("-", options.json ? report.dump(2) + '\n' : table_text(report));
  return kExitDone;
}

void check(const BenchCommOptions& options) {
  if (options.ranks < 1 || options.ranks > 256) fail<InvalidArgument>("--ranks must be 1 to 256");
  for (const int64_t bytes : options.bytes) {
    if (bytes < 4 || bytes > 1 << 30 || bytes % 4 != 0) {
      fail<InvalidArgument>("--bytes takes multiples of 4 up to 1 GiB, not {}", bytes);
    }
  }
  // A group of one finds an unknown backend before any rank is started.
  comm::Group::stateless({}, {options.backend});
}

int bench_comm(BenchCommOptions options) {
  if (options.bytes.empty()) {
    for (int64_t bytes = 4 << 10; bytes <= 16 << 20; bytes *= 4) options.bytes.push_back(bytes);
  }
  check(options);
  if (options.external_launcher) return run_rank(options, comm::read_launch_environment().world);
  const comm::StoreServer store;
  std::list<RankProcess> others;
  for (int rank = 1; rank < options.ranks; ++rank) others.emplace_back(options, rank, store.port());
  return run_rank(options, {.port = store.port(), .size = options.ranks});
}

}  // namespace

void add_bench_comm(Command bench) {
  Command command = bench.add_command("comm", "Microseconds per all-reduce and all-gather");
  const auto o = std::make_shared<BenchCommOptions>();
  command.add("--ranks", o->ranks, "How many processes to run");
  command.add("--backend", o->backend, "auto, shm, gloo or a plugin's");
  command.add("--bytes", o->bytes, "Sizes of each rank's input (4 KiB to 16 MiB)")
      .splits_at_commas()
      .shown_as("N,...");
  command.add_switch("--external-launcher", o->external_launcher, "Be one rank of a launcher's job")
      .excludes("--ranks");
  command.add_switch("--json", o->json, "Print JSON");
  command.set_action([o] { return bench_comm(*o); });
}

}  // namespace lockstep::cli
