#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/json/json.h"
#include "cli/batch/input.h"
#include "cli/batch/job_options.h"
#include "lockstep/engine.h"

/// A job's manifest is a flat JSON object with all that decides the bytes of its output. Layout and
/// batch limits decide nothing, and are not in it.
namespace lockstep::cli {

/// The part that is known before the model is loaded.
Json describe_job(const Input& input, const RowDefaults& defaults, const EngineOptions& options);

/// Adds the rest, with a hash of each file of the model and of the adapters.
void describe_engine(const Engine& engine, const RowDefaults& defaults,
                     const EngineOptions& options, Json& manifest);

/// False for a job of version 0.1.0, to which a row's add_generation_prompt was data.
bool rows_set_generation_prompt(const Json& recorded);
/// The settings of a row that did not exist when the job was begun.
std::set<std::string, std::less<>> newer_keys(const Json& recorded);
/// A job that is older than the parsers of tool calls and reasoning is finished without them.
void keep_unparsed_replies(const Json& recorded, EngineOptions& options);

/// The option with which a job was begun.
GenerationConfig recorded_generation_config(const Json& recorded);

/// Gives a resumed job what its first run chose for itself, such as the seed.
void keep_recorded_options(const Json& recorded, EngineOptions& options);

/// Adds to a manifest of version 0.1.0 what that version read but did not record. Throws
/// InvalidArgument if it computed something else with this model. Later manifests stay as they are.
Json bring_up_to_date(Json recorded, const Json& current, const Engine& engine,
                      const EngineOptions& options);

/// The files of the model and the adapters that a whole manifest has hashes of.
std::vector<std::filesystem::path> hashed_files(const Engine& engine, const Json& manifest);

/// Throws InvalidArgument, listing each entry of `current` that `recorded` has otherwise. A setting
/// that `recorded` lacks counts as its default, so a new one needs no new format.
void check_same_job(const Json& recorded, const Json& current, const std::string& output_name);

}  // namespace lockstep::cli
