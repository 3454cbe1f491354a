#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/options.h"
#include "lockstep/request.h"
#include "server/server.h"

/// The program's commands. Each returns an exit status, or throws.
namespace lockstep::cli {

inline constexpr int kExitDone = 0;
inline constexpr int kExitRowsFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitFailed = 3;

int serve(server::ServerOptions options, const EngineOptions& engine_options);

struct BenchOptions {
  std::vector<std::string> workloads;  ///< Empty for the platform's usual ones.
  bool roofline = true;
  int repeats = 3;
  bool json = false;
};

int bench_engine(const BenchOptions& options, EngineOptions engine_options);
std::vector<std::string> bench_workload_names();

/// Describes the system, and the plan of an engine if there are options for one.
int info(const std::optional<EngineOptions>& engine_options, bool json);

/// The command that the arguments ask for, which may be to print help. Throws InvalidArgument.
std::function<int()> parse_arguments(int argc, const char* const* argv);

}  // namespace lockstep::cli
