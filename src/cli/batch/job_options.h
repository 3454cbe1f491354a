#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/common/command.h"
#include "cli/formats/splitter.h"
#include "fields/enum_names.h"
#include "lockstep/engine.h"
#include "protocol/rows/row_defaults.h"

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

using protocol::RowDefaults;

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

/// Allows the images of the command line, or those beside the input file.
void allow_images_of_job(const GenerateOptions& job, EngineOptions& options);
void allow_all_images(EngineOptions& options);

}  // namespace lockstep::cli
