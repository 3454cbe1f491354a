#pragma once

#include "cli/common/command.h"
#include "lockstep/options.h"

/// What the commands that start an engine share.
namespace lockstep::cli {

inline constexpr const char* kEngineHeading = "Engine";

/// Adds the flags of one group of engine options, under that group's heading.
void add_engine_flags(Command command, EngineOptions& options,
                      fields::FlagOf group = fields::FlagOf::kAllCommands);

/// Such as "DP 2 x TP 4". It names PP only if there are several stages.
std::string describe_layout(const EngineOptions& options);

/// Under a launcher, only the first process runs a command. The others lend it their ranks.
bool follows(const EngineOptions& options);
int lead_or_follow(const EngineOptions& options, const Command::Action& action);

}  // namespace lockstep::cli
