#include "cli/batch/generate.h"

#include "base/deadline.h"
#include "base/error.h"
#include "base/os/log.h"
#include "cli/batch/batch_job.h"
#include "cli/batch/job_files.h"
#include "cli/batch/manifest.h"
#include "cli/batch/output.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/resident_memory.h"
#include "cli/common/signals.h"
#include "cli/common/stopwatch.h"
#include "fields/reports.h"

namespace lockstep::cli {
namespace {

ResultStyle result_style(const GenerateOptions& options) {
  const SamplingParams& params = options.defaults.params;
  // Plain text has no place for log-probabilities.
  if (options.input || options.output || params.logprobs || params.prompt_logprobs ||
      options.defaults.keep_prompt) {
    return ResultStyle::kJsonLines;
  }
  const bool one_sample = options.prompts.size() == 1 && params.n == 1;
  return one_sample ? ResultStyle::kStreamedText : ResultStyle::kText;
}

// The engine would refuse every row instead, after --overwrite has emptied the output.
void check_token_flags(const SamplingParams& params, int vocab_size) {
  const auto check = [vocab_size](const char* flag, TokenId token) {
    if (token >= 0 && token < vocab_size) return;
    fail<InvalidArgument>("{}: there is no token {}; the vocabulary has the ids 0 to {}", flag,
                          token, vocab_size - 1);
  };
  for (const TokenId token : params.stop_token_ids) check("--stop-token-ids", token);
  for (const auto& [token, bias] : params.logit_bias) check("--logit-bias", token);
}

void check_lora_flag(const std::string& name, const EngineOptions& options) {
  if (name.empty() || options.lora_modules.contains(name)) return;
  fail<InvalidArgument>("--lora: there is no adapter {0}; add --lora-modules {0}=PATH", name);
}

Input open_input(const GenerateOptions& options) {
  const std::string& key = options.defaults.prompt_key;
  if (!key.empty() && options.input_format == InputFormat::kText) {
    fail<InvalidArgument>("--prompt-key names a column, but --input-format text has none");
  }
  if (!options.input) return Input(options.prompts);
  return {*options.input, options.input_format, key};
}

RowCounts skip_done_rows(Output& output, Input& input, const RowDefaults& defaults,
                         const Engine& engine) {
  const protocol::Catalog catalog = protocol::catalog_of(engine);
  return output.skip_done_rows(input, [&](const InputRow& row) {
    return engine.images_digest(parse_row(row, defaults, catalog).request);
  });
}

// Returns whether that changed the options.
bool keep_platform(const Json& resumed, const GenerateOptions& options, std::string& platform) {
  const Json& recorded = resumed["platform"];
  const bool is_open = !options.names_platform || platform == "auto";
  if (!is_open || !recorded.is_string() || recorded.as_string() == platform) return false;
  platform = recorded.as_string();
  log::info("the platform is {}, on which {} was begun", platform, *options.output);
  return true;
}

// The user has not named a kept platform, so a refusal must say where it comes from.
Engine start_engine(const EngineOptions& options, bool has_kept_platform) {
  try {
    return Engine(options);
  } catch (const InvalidArgument& error) {
    if (!has_kept_platform) throw;
    fail<InvalidArgument>("cannot resume on the job's platform, {}: {}", options.platform,
                          error.what());
  }
}

struct JobReport {
  RowCounts resumed;
  RowCounts written;
  double load_seconds = 0;
  double run_seconds = 0;
};

Json stats_json(const JobReport& job, const Engine& engine) {
  const EngineStats stats = engine.stats();
  Json::Object report{
      {"rows", job.written.rows},
      {"failed_rows", job.written.failed},
      {"resumed_rows", job.resumed.rows},
      {"seed", engine.seed()},
      {"kernel_set", engine.plan().kernel_set},
      {"load_seconds", job.load_seconds},
      {"run_seconds", job.run_seconds},
      {"tokens_per_second", static_cast<double>(stats.generated_tokens) / job.run_seconds},
      {"peak_resident_bytes", peak_resident_bytes()},
  };
  std::ranges::move(fields::report_of(stats), std::back_inserter(report));
  return report;
}

void write_stats(const std::string& path, const Json& stats, Deadline deadline) {
  const std::string text = stats.dump(2) + '\n';
  if (!is_stream(path)) return kStatsFile.write(path, text);
  write_report(path, text, [&] {
    if (deadline.passed()) fail("the statistics are lost, since nobody reads {}", path);
  });
}

// A job that fails gets its statistics too, or an earlier run's would pass for them.
void run_job(BatchJob& job, const GenerateOptions& options, const Engine& engine,
             JobReport& report) {
  const Stopwatch running;
  const auto complete_report = [&](Deadline deadline) {
    report.written = job.written();
    report.run_seconds = running.seconds();
    if (options.stats) write_stats(*options.stats, stats_json(report, engine), deadline);
  };
  try {
    job.run();
  } catch (const Error& error) {
    // The status for bad input says that no file has changed.
    if (!job.has_begun_output() && dynamic_cast<const InvalidArgument*>(&error) != nullptr) throw;
    try {
      complete_report(Deadline::after(std::chrono::milliseconds(200)));
    } catch (const Error& second) {
      log::error("{}", second.what());
    }
    throw Error(error.what());
  }
  complete_report(Deadline::never());
}

void log_summary(const JobReport& job, const Engine& engine, const Output& output) {
  if (interrupt_status() != 0) {
    log::warning("interrupted after {} rows{}", job.written.rows,
                 output.is_resumable() ? "; --resume goes on from there" : "");
    return;
  }
  const EngineStats stats = engine.stats();
  const int64_t tokens = stats.generated_tokens;
  log::info("rows: {}; new tokens: {} in {:.2f} s, {:.0f} tokens/s", job.written.rows, tokens,
            job.run_seconds, static_cast<double>(tokens) / job.run_seconds);
  if (const auto rate = stats.acceptance_rate()) log::info("drafts accepted: {:.0f}%", 100 * *rate);
  if (job.written.rows == 0) log::warning("the input has no rows");
  if (job.written.failed > 0)
    log::error("{} of {} rows failed", job.written.failed, job.written.rows);
}

int generate(const GenerateOptions& options, EngineOptions engine_options) {
  // All that can be refused without the model comes before loading it.
  options.defaults.params.validate();
  check_lora_flag(options.defaults.lora, engine_options);
  const JobFiles files(options, engine_options);
  Input input = open_input(options);
  const std::unique_ptr<Output> output = open_output(options);
  const Json* resumed = output->resumed_manifest();
  const bool has_kept_platform =
      resumed != nullptr && keep_platform(*resumed, options, engine_options.platform);
  if (resumed != nullptr && !options.names_generation_config)
    engine_options.generation_config = recorded_generation_config(*resumed);
  if (resumed != nullptr) keep_unparsed_replies(*resumed, engine_options);
  Json manifest = describe_job(input, options.defaults, engine_options);
  if (resumed != nullptr) {
    check_same_job(*resumed, manifest, *options.output);
    keep_recorded_options(*resumed, engine_options);
  }
  allow_images_of_job(options, engine_options);

  const Stopwatch loading;
  Engine engine = start_engine(engine_options, has_kept_platform);
  check_token_flags(options.defaults.params, engine.plan().vocab_size);
  RowDefaults defaults = with_model_sampling(options.defaults, engine);
  if (output->is_resumable()) {
    describe_engine(engine, defaults, engine_options, manifest);
    output->set_manifest(manifest);
    files.check_spared(hashed_files(engine, manifest));
  }
  JobReport report;
  if (resumed != nullptr) {
    check_same_job(bring_up_to_date(*resumed, manifest, engine, engine_options), manifest,
                   *options.output);
    defaults.rows_set_generation_prompt = rows_set_generation_prompt(*resumed);
    defaults.data_keys = newer_keys(*resumed);
    report.resumed = skip_done_rows(*output, input, defaults, engine);
    log::info("resuming {} after {} rows", *options.output, report.resumed.rows);
  }
  report.load_seconds = loading.seconds();

  const ResultStyle style = result_style(options);
  BatchJob job(engine, engine_options, defaults, input, *output, style, report.resumed);
  defer_interrupts();
  run_job(job, options, engine, report);

  if (style == ResultStyle::kJsonLines) log_summary(report, engine, *output);
  if (interrupt_status() != 0) return interrupt_status();
  return report.written.failed > 0 ? kExitRowsFailed : kExitDone;
}

}  // namespace

void add_generate(Command program) {
  Command command = program.add_command("generate", "Complete prompts, or a file of them");
  const auto job = std::make_shared<GenerateOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  add_job_flags(command, *job);
  add_engine_flags(command, *engine, fields::FlagOf::kGenerateAndServe);
  add_engine_flags(command, *engine, fields::FlagOf::kGenerate);
  add_engine_flags(command, *engine);

  command.set_action([command, job, engine] {
    if (job->prompts.empty() && !job->input) {
      fail<InvalidArgument>("give a prompt, or -i FILE; `-i -` reads standard input");
    }
    note_given_flags(command, *job);
    return lead_or_follow(*engine, [&] { return generate(*job, *engine); });
  });
}

}  // namespace lockstep::cli
