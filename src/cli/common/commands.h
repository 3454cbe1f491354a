#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cli/batch/input.h"
#include "lockstep/options.h"
#include "lockstep/request.h"
#include "server/server.h"

/// The program's commands. Each returns an exit status, or throws.
namespace lockstep::cli {

inline constexpr int kExitDone = 0;
inline constexpr int kExitRowsFailed = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitFailed = 3;

/// What a row gets unless it says otherwise.
struct RowDefaults {
  /// For a chat or another prompt. Throws InvalidArgument.
  SamplingParams params_for(bool is_chat) const {
    return with_model_params ? with_model_params(is_chat) : params;
  }

  SamplingParams params{.max_tokens = 256};
  std::set<std::string> given_params;  ///< Those that flags have set.
  /// Adds the model's own settings to `params`, once there is a model.
  std::function<SamplingParams(bool is_chat)> with_model_params;
  bool chat = false;  ///< A text prompt is a user's message.
  std::string lora;
  std::vector<std::string> images;  ///< For the prompts of the command line.
  std::string prompt_key;           ///< If there is one, all other keys are data.
  bool keep_prompt = false;
  bool add_generation_prompt = true;
  bool rows_set_generation_prompt = true;  ///< Not in a job that was begun while that key was data.
};

struct GenerateOptions {
  std::vector<std::string> prompts;
  std::optional<std::string> input;
  InputFormat input_format = InputFormat::kAuto;
  std::optional<std::string> output;
  bool resume = false;
  bool overwrite = false;
  bool names_platform = false;           ///< If not, a resumed job keeps its own.
  bool names_generation_config = false;  ///< Likewise.
  std::optional<std::string> stats;
  RowDefaults defaults;
};

int generate(const GenerateOptions& options, EngineOptions engine_options);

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
