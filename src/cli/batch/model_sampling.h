#pragma once

#include "base/json/json.h"
#include "cli/batch/job_options.h"
#include "lockstep/engine.h"

/// What a model's generation_config.json does to a job of `generate`.
namespace lockstep::cli {

/// Adds the model's settings, under those of the flags that were given. Throws
/// InvalidArgument at once if those cannot be followed for the job's text prompts.
RowDefaults with_model_sampling(RowDefaults defaults, const Engine& engine);

/// For the manifest: the settings that such a prompt gets from the model, or null for none.
Json describe_model_sampling(const RowDefaults& defaults, bool is_chat);

/// The option with which a job was begun.
GenerationConfig recorded_generation_config(const Json& manifest);

}  // namespace lockstep::cli
