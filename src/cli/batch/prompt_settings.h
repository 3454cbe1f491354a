#pragma once

#include "base/json/json.h"
#include "cli/batch/job_options.h"
#include "lockstep/engine.h"

/// The options that decide what a job makes of its rows: the chat template and its time, and where
/// images may come from.
namespace lockstep::cli {

/// Adds those that the user has given to a job's manifest.
void describe_prompt_flags(const EngineOptions& options, Json& manifest);
/// Adds what the engine has made of them.
void describe_chat_template(const Engine& engine, const EngineOptions& options, Json& manifest);

/// Completes them from where the rows come from, and from the manifest of a job that is resumed.
void complete_prompt_settings(const GenerateOptions& job, const Json* resumed,
                              EngineOptions& options);

inline constexpr const char* kChatTemplateTime = "chat_template_time";

}  // namespace lockstep::cli
