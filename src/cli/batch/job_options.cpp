#include "cli/batch/job_options.h"

#include <filesystem>

#include "fields/request_fields.h"
#include "fields/sampling_fields.h"

namespace lockstep::cli {
namespace {

void add_structure_flags(Command command, StructuredOutputs& wanted) {
  constexpr const char* kWhole = "--structured-outputs";
  command.add("--json-schema", wanted.json, "Write JSON that this schema accepts")
      .shown_as("JSON")
      .excludes(kWhole);
  command.add("--regex", wanted.regex, "Write a text that this matches").excludes(kWhole);
  command.add("--choice", wanted.choice, "Write one of these; may be repeated").excludes(kWhole);
  command.add("--grammar", wanted.grammar, "Follow this grammar, in Lark or GBNF").excludes(kWhole);
}

}  // namespace

void add_job_flags(Command command, GenerateOptions& job) {
  RowDefaults& rows = job.defaults;
  command.add("PROMPT", job.prompts, "Put -- before one that starts with -")
      .takes_many()
      .shown_as("...");
  command.add_switch("--chat", rows.chat, "Treat text prompts as a user's message");
  command.add("-i,--input", job.input, "JSON, CSV, Parquet or text; - is standard input")
      .shown_as("FILE")
      .excludes("PROMPT");
  command.add("--input-format", job.input_format, "auto goes by the name and first row")
      .needs("--input");
  command.add("--prompt-key", rows.prompt_key, "The column of prompts; all others are data")
      .shown_as("NAME")
      .needs("--input");
  command.add_switch("--keep-prompt", rows.keep_prompt, "Copy each prompt to the output");
  command.add("--add-generation-prompt", rows.add_generation_prompt,
              "Begin the assistant's turn after a chat");
  command.add("--image", rows.images, "An image for each PROMPT. May be repeated")
      .shown_as("PATH|URL")
      .excludes("--input");
  command.add("--lora", rows.lora, "The adapter of rows that name none").shown_as("NAME");
  command.add("-o,--output", job.output, "Write JSON Lines here, or NAME.parquet").shown_as("FILE");
  command.add_switch("--resume", job.resume, "Go on with an unfinished output").needs("--output");
  command.add_switch("--overwrite", job.overwrite, "Replace an existing output")
      .needs("--output")
      .excludes("--resume");
  command.add("--stats", job.stats, "Write times and counters here, as JSON").shown_as("FILE");
  fields::for_each_row(fields::kSamplingFields, rows.params, [&](const auto& row, auto& value) {
    if (row.flag_of != fields::FlagOf::kNoCommand) command.under("Sampling").add(row, value);
  });
  add_structure_flags(command.under("Sampling"), rows.params.structured_outputs);
}

void note_given_flags(const Command& command, GenerateOptions& job) {
  job.names_platform = command.was_given("--platform");
  job.names_generation_config = command.was_given("--generation-config");
  RowDefaults& rows = job.defaults;
  fields::for_each_row(fields::kSamplingFields, rows.params, [&](const auto& row, auto& /*value*/) {
    if (row.flag_of != fields::FlagOf::kNoCommand && command.was_given(fields::flag_name(row.name)))
      rows.given_params.emplace(row.name);
  });
  // As when "$(cat FILE)" has found no file.
  for (const char* flag : {"--json-schema", "--regex", "--grammar"}) {
    if (command.was_given(flag) && !rows.params.structured_outputs.is_set())
      fail<InvalidArgument>("{} is empty", flag);
  }
}

void allow_images_of_job(const GenerateOptions& job, EngineOptions& options) {
  namespace fs = std::filesystem;
  if (!job.input) return allow_all_images(options);  // Each was named with --image, by the user.
  std::error_code ignored;
  if (*job.input == "-" || !fs::is_regular_file(*job.input, ignored)) return;
  const fs::path folder = fs::canonical(*job.input, ignored).parent_path();
  if (folder.has_relative_path()) options.allowed_local_media_path.push_back(folder);
}

void allow_all_images(EngineOptions& options) {
  options.allowed_local_media_path.emplace_back("/");
  if (options.allowed_media_domains.empty()) options.allowed_media_domains = {"*"};
}

}  // namespace lockstep::cli
