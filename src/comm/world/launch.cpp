#include <charconv>
#include <climits>
#include <sstream>

#include "base/env.h"
#include "base/error.h"
#include "lockstep/comm/world.h"

namespace lockstep::comm {
namespace {

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

/// The innermost first: torchrun and mpirun are often started by srun, and inherit its variables.
constexpr Launcher kLaunchers[] = {
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", nullptr},
};

std::string require(const char* variable) {
  if (std::optional<std::string> value = env(variable)) return *value;
  fail<InvalidArgument>("{} is not set; every rank needs it", variable);
}

int number(const char* variable, int least, int most) {
  const std::string text = require(variable);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    fail<InvalidArgument>("{} is '{}', and not a number from {} to {}", variable, text, least,
                          most);
  }
  return value;
}

/// This node's entry in a list such as "4(x2),3", which gives the tasks of three nodes.
std::optional<int> slurm_tasks_on_node() {
  const std::optional<std::string> list = env("SLURM_STEP_TASKS_PER_NODE");
  if (!list) return std::nullopt;
  int nodes_before = number("SLURM_NODEID", 0, INT_MAX);
  std::istringstream entries(*list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const size_t repeat = entry.find("(x");
    const int tasks = std::atoi(entry.c_str());
    const int nodes = repeat == std::string::npos ? 1 : std::atoi(entry.c_str() + repeat + 2);
    if (tasks < 1 || nodes < 1) break;
    nodes_before -= nodes;
    if (nodes_before < 0) return tasks;
  }
  fail<InvalidArgument>("SLURM_STEP_TASKS_PER_NODE is '{}', which has no entry for node {}", *list,
                        require("SLURM_NODEID"));
}

std::optional<int> local_size(const Launcher& launcher, const Launch& launch) {
  if (launcher.local_size == nullptr) return slurm_tasks_on_node();
  if (!env(launcher.local_size)) return std::nullopt;
  return number(launcher.local_size, launch.local_rank + 1, launch.world.size);
}

Launch read(const Launcher& launcher) {
  Launch launch{.launcher = launcher.name};
  WorldOptions& world = launch.world;
  world.size = number(launcher.size, 1, INT_MAX);
  world.rank = number(launcher.rank, 0, world.size - 1);
  if (env(launcher.local_rank)) launch.local_rank = number(launcher.local_rank, 0, world.size - 1);
  const std::optional<int> told = local_size(launcher, launch);
  launch.local_size = told.value_or(world.size);
  launch.tells_local_size = told.has_value();

  if (!env("MASTER_ADDR") || !env("MASTER_PORT")) {
    fail<InvalidArgument>(
        "MASTER_ADDR and MASTER_PORT must be set, on every rank, to the address of rank 0's host "
        "and a free port there");
  }
  world.host = require("MASTER_ADDR");
  world.port = number("MASTER_PORT", 1, 65535);
  world.serve_store = env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  // Each of torchrun's agents counts restarts for itself, so no such count can go into the prefix.
  // The rendezvous tells one attempt from another.
  world.prefix = "launched";
  return launch;
}

}  // namespace

Launch read_launch_environment() {
  for (const Launcher& launcher : kLaunchers) {
    if (env(launcher.rank)) return read(launcher);
  }
  fail<InvalidArgument>(
      "none of RANK, OMPI_COMM_WORLD_RANK and SLURM_PROCID is set; start this program with "
      "torchrun, mpirun or srun");
}

}  // namespace lockstep::comm
