#include "engine/setup/options.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/setup/platform_choice.h"
#include "fields/engine_options.h"
#include "image/fetch/access.h"
#include "layers/context.h"
#include "models/overrides.h"
#include "text/chat/chat_template.h"
#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer_config.h"
#include "weights/files/model_folder.h"
#include "weights/table/precision.h"

namespace lockstep::engine {
namespace {

void validate(const Rendezvous& rendezvous, const EngineOptions& options) {
  const auto& [host, port, process, processes, prefix, secret] = rendezvous;
  if (options.external_launcher)
    fail<InvalidArgument>("an engine has a rendezvous or an external launcher, not both");
  const int dp = options.data_parallel_size;
  const int stages = options.pipeline_parallel_size;
  if (processes != dp && (dp != 1 || processes != options.replica_size())) {
    fail<InvalidArgument>(
        "a rendezvous has one process for each replica, or one for each rank of a single replica; "
        "{} processes fit neither data_parallel_size {} nor tensor_parallel_size {}{}",
        processes, dp, options.tensor_parallel_size,
        stages > 1 ? fmt::format(" x pipeline_parallel_size {}", stages) : "");
  }
  if (process < 0 || process >= processes)
    fail<InvalidArgument>("there is no process {} among the {} of the rendezvous", process,
                          processes);
}

void validate_trace(const EngineOptions& options) {
  if (!options.trace.empty() && options.rendezvous &&
      options.rendezvous->processes != options.data_parallel_size) {
    fail<InvalidArgument>("there is no trace of ranks that shut down each on its own");
  }
}

// Each process of a rendezvous writes its own replica's, and all are often given one name.
std::filesystem::path own_trace_path(const EngineOptions& options) {
  std::filesystem::path path = std::filesystem::absolute(options.trace);
  if (!options.rendezvous || options.data_parallel_size == 1) return path;
  return path.replace_extension(
      fmt::format("dp{}{}", options.rendezvous->process, path.extension().string()));
}

void validate_executor(const EngineOptions& options) {
  if (options.distributed_executor_backend != ExecutorBackend::kRay) return;
  if (options.external_launcher || options.rendezvous) {
    fail<InvalidArgument>("Ray cannot place the ranks of processes that {} has started",
                          options.external_launcher ? "a launcher" : "another program");
  }
  if (options.first_device)
    fail<InvalidArgument>("first_device does not go with Ray, which assigns the devices");
}

void validate_experts(const EngineOptions& options) {
  layers::mesh_of(options);  // It refuses runs that do not divide a stage's ranks.
  if (!options.enable_eplb && (options.eplb_interval || options.num_redundant_experts != 0)) {
    fail<InvalidArgument>("{} needs enable_eplb",
                          options.eplb_interval ? "eplb_interval" : "num_redundant_experts");
  }
}

void validate_speculation(const EngineOptions& options) {
  if (options.num_speculative_tokens && options.speculative_method == SpeculativeMethod::kNone)
    fail<InvalidArgument>("num_speculative_tokens does not go with speculative_method none");
}

void resolve_chat_options(EngineOptions& options) {
  std::string& time = options.chat_template_time;
  try {
    if (!time.empty()) time = text::WallTime::parse(time).to_string();
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("chat_template_time: {}", error.what());
  }
  text::choose_call_format(options.tool_call_parser, "");
  text::choose_reasoning_format(options.reasoning_parser, "");
  if (!options.chat_template.empty()) {
    options.chat_template = text::read_template(options.chat_template);
  }
}

// Launched ranks compare the text.
void resolve_overrides(std::string& text) {
  const Json overrides = models::parse_overrides(text);
  text = overrides.as_object().empty() ? "" : overrides.dump();
}

// It stays empty where the model's own is meant.
void resolve_tokenizer(EngineOptions& options) {
  const std::string revision = std::exchange(options.tokenizer_revision, "");
  std::string name = std::exchange(options.tokenizer, "");
  if (name.empty()) name = options.model;
  if (name == options.model && (revision.empty() || revision == options.revision)) return;
  if (options.skip_tokenizer_init) return;
  const std::filesystem::path folder = weights::resolve_model(
      name, weights::ModelFiles::kTokenizer,
      revision.empty() ? weights::Revision() : weights::Revision{revision}, options.download_dir);
  if (!std::filesystem::exists(folder / weights::kTokenizerFile))
    fail<ModelError>("the tokenizer {} has no {}{}", name, weights::kTokenizerFile,
                     text::advice_on_converting(folder));
  options.tokenizer = std::filesystem::absolute(folder);
}

}  // namespace

void validate_layout(const EngineOptions& options) {
  // A fault in any other option is reported once the ranks have met, so that all of them hear it.
  const EngineOptions layout{.tensor_parallel_size = options.tensor_parallel_size,
                             .data_parallel_size = options.data_parallel_size,
                             .pipeline_parallel_size = options.pipeline_parallel_size,
                             .timeout = options.timeout};
  fields::check_ranges(fields::kEngineOptions, layout);
  const int most_stages = fields::kMaxRanks / options.tensor_parallel_size;
  fields::check_range("pipeline_parallel_size", options.pipeline_parallel_size,
                      {.min = 1, .max = most_stages});
  const int most_replicas = fields::kMaxRanks / options.replica_size();
  fields::check_range("data_parallel_size", options.data_parallel_size,
                      {.min = 1, .max = most_replicas});
  if (options.rendezvous) validate(*options.rendezvous, options);
}

EngineOptions resolve_options(EngineOptions options, weights::ModelFiles most) {
  using weights::ModelFiles;
  validate_layout(options);
  fields::check_ranges(fields::kEngineOptions, options);
  const weights::Precision precision(options);  // It refuses an unknown dtype.
  validate_trace(options);
  validate_executor(options);
  validate_experts(options);
  validate_speculation(options);
  image::check_access_options(options);
  resolve_chat_options(options);
  resolve_overrides(options.hf_overrides);
  if (most > ModelFiles::kConfig) resolve_tokenizer(options);
  if (!options.trace.empty()) options.trace = own_trace_path(options);
  const bool is_dummy = options.load_format == LoadFormat::kDummy;
  const ModelFiles files =
      std::min(most, is_dummy ? ModelFiles::kConfigAndTokenizer : ModelFiles::kAll);
  options.model = std::filesystem::absolute(
      weights::resolve_model(options.model, files, {options.revision}, options.download_dir));
  options.revision = EngineOptions().revision;  // A folder has no other.
  if (options.platform == "auto") options.platform = choose_platform(options);
  return options;
}

}  // namespace lockstep::engine
