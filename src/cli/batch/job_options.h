#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cli/common/command.h"
#include "cli/formats/splitter.h"
#include "fields/enum_names.h"
#include "lockstep/engine.h"

namespace lockstep {

template <>
inline constexpr auto kNames<cli::InputFormat> = std::to_array<Named<cli::InputFormat>>({
    {"auto", cli::InputFormat::kAuto},
    {"jsonl", cli::InputFormat::kJsonl},
    {"json", cli::InputFormat::kJson},
    {"csv", cli::InputFormat::kCsv},
    {"tsv", cli::InputFormat::kTsv},
    {"unquoted-tsv", cli::InputFormat::kUnquotedTsv},
    {"text", cli::InputFormat::kText},
});

}  // namespace lockstep

/// What the command line says about a job of `generate`, and what follows from it.
namespace lockstep::cli {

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

void add_job_flags(Command command, GenerateOptions& job);
/// Once the arguments have been read.
void note_given_flags(const Command& command, GenerateOptions& job);

/// Adds the model's settings, under those of the flags that were given. Throws
/// InvalidArgument at once if those cannot be followed for the job's text prompts.
RowDefaults with_model_sampling(RowDefaults defaults, const Engine& engine);

/// Allows the images of the command line, or those beside the input file.
void allow_images_of_job(const GenerateOptions& job, EngineOptions& options);
void allow_all_images(EngineOptions& options);

}  // namespace lockstep::cli
