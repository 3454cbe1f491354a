#include "cli/common/engine_command.h"

#include "cli/common/exit_status.h"
#include "fields/engine_options.h"
#include "lockstep/comm/world.h"
#include "lockstep/engine.h"

namespace lockstep::cli {
namespace {

const char* heading_of(fields::FlagOf group) {
  if (group == fields::FlagOf::kGenerateAndServe) return "Chats";
  return group == fields::FlagOf::kGenerate ? "Images" : kEngineHeading;
}

}  // namespace

void add_engine_flags(Command command, EngineOptions& options, fields::FlagOf group) {
  fields::for_each_row(fields::kEngineOptions, options, [&](const auto& row, auto& value) {
    if (row.flag_of == group) command.under(heading_of(group)).add(row, value);
  });
}

std::string describe_layout(const EngineOptions& options) {
  const int stages = options.pipeline_parallel_size;
  return fmt::format("DP {}{} x TP {}", options.data_parallel_size,
                     stages > 1 ? fmt::format(" x PP {}", stages) : "",
                     options.tensor_parallel_size);
}

bool follows(const EngineOptions& options) {
  return options.external_launcher && comm::read_launch_environment().world.rank != 0;
}

int lead_or_follow(const EngineOptions& options, const Command::Action& action) {
  if (!follows(options)) return action();
  follow_engine(options);
  return kExitDone;
}

}  // namespace lockstep::cli
