// The command line: the only file that includes CLI11.

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/json/number.h"
#include "cli/batch/output.h"
#include "cli/bench/bench_comm.h"
#include "cli/common/commands.h"
#include "cli/common/signals.h"
#include "fields/enum_names.h"
#include "fields/request_fields.h"
#include "lockstep/comm/world.h"
#include "lockstep/engine.h"

namespace lockstep::cli {
namespace {

// We convert values ourselves: CLI11 reads "010" as 8 and "" as 0, and splits "[a,b]".
void parse_into(const std::string& text, std::string& value) { value = text; }
void parse_into(const std::string& text, std::vector<std::string>& list) { list.push_back(text); }

template <typename Number>
  requires std::is_arithmetic_v<Number>
void parse_into(const std::string& text, Number& value) {
  value = parse_number<Number>(text);
}

template <typename T>
void parse_into(const std::string& text, std::optional<T>& value) {
  parse_into(text, value.emplace());
}

void parse_into(const std::string& text, std::vector<int64_t>& list) {
  parse_into(text, list.emplace_back());
}

// 1,2 or [1, 2]
void parse_into(const std::string& text, std::vector<TokenId>& tokens) {
  const Json list = Json::parse(text.starts_with('[') ? text : "[" + text + "]");
  std::ranges::copy(parse_token_ids(list), std::back_inserter(tokens));
}

// 1:-5,2:0.5 or {"1": -5, "2": 0.5}
void parse_into(const std::string& text, std::map<TokenId, double>& biases) {
  if (text.starts_with('{')) {
    for (const auto& [token, bias] : parse_logit_bias(Json::parse(text))) biases[token] = bias;
    return;
  }
  for (const std::string& pair : CLI::detail::split(text, ',')) {
    const size_t colon = pair.find_first_of(":=");
    if (colon == std::string::npos) fail<InvalidArgument>("expected ID:BIAS, not \"{}\"", pair);
    const auto token = parse_number<TokenId>(pair.substr(0, colon));
    biases[token] = parse_number<double>(pair.substr(colon + 1));
  }
}

// NAME=PATH
void parse_into(const std::string& text, std::map<std::string, std::string>& paths) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos || equals + 1 == text.size()) {
    fail<InvalidArgument>("expected NAME=PATH, not \"{}\"; put -- before a prompt", text);
  }
  if (!paths.emplace(text.substr(0, equals), text.substr(equals + 1)).second) {
    fail<InvalidArgument>("the name {} is given twice", text.substr(0, equals));
  }
}

template <typename T>
constexpr const char* kPlaceholder = std::is_integral_v<T>         ? "N"
                                     : std::is_floating_point_v<T> ? "X"
                                                                   : "TEXT";
template <typename T>
constexpr const char* kPlaceholder<std::optional<T>> = kPlaceholder<T>;
template <>
constexpr const char* kPlaceholder<std::vector<TokenId>> = "ID,...";
template <>
constexpr const char* kPlaceholder<std::map<TokenId, double>> = "ID:BIAS,...";

/// Adds options under one heading of a command's help.
class Flags {
 public:
  Flags(CLI::App& command, const char* heading) : command_(command), heading_(heading) {}

  /// Takes one value each time that it is given. The last counts, unless `value` is a list.
  template <typename T>
  CLI::Option* add(const std::string& names, T& value, const std::string& help) {
    CLI::Option* option =
        add_parser(names, help, [&value](const std::string& text) { parse_into(text, value); });
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      const std::string fallback = fmt::to_string(value);
      if (!fallback.empty()) option->description(fmt::format("{} ({})", help, fallback));
    }
    return option->option_text(kPlaceholder<T>);
  }

  /// --name and --no-name
  CLI::Option* add(const std::string& name, bool& value, const std::string& help) {
    const std::string names = fmt::format("{},!--no-{}", name, name.substr(2));
    return command_.add_flag(names, value, value ? help + " (on)" : help)->group(heading_);
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  CLI::Option* add(const std::string& name, Enum& value, const std::string& help) {
    const std::string all = join_names<Enum>("|");
    const auto parse = [&value, all](const std::string& text) {
      const std::optional<Enum> choice = find_named<Enum>(text);
      if (!choice) fail<InvalidArgument>("expected {}, not \"{}\"", all, text);
      value = *choice;
    };
    return add_parser(name, fmt::format("{} ({})", help, name_of(value)), parse)->option_text(all);
  }

 private:
  CLI::Option* add_parser(const std::string& names, const std::string& help,
                          std::function<void(const std::string&)> parse) {
    const auto parse_all = [name = names.substr(names.rfind(',') + 1),
                            parse = std::move(parse)](const CLI::results_t& texts) {
      try {
        std::ranges::for_each(texts, parse);
      } catch (const InvalidArgument& error) {
        fail<InvalidArgument>("{}: {}", name, error.what());
      }
      return true;
    };
    return command_.add_option(names, parse_all, help)->take_all()->group(heading_);
  }

  CLI::App& command_;
  const char* heading_;
};

class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(36); }

  std::string make_option_usage(const CLI::Option* positional) const override {
    return fmt::format("[{}...]", positional->get_name());
  }

  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    if (option->get_fnames().empty()) return Formatter::make_option_name(option, is_positional);
    return "--[no-]" + option->get_lnames().front();
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return " " + option->get_option_text();
  }
};

constexpr const char* kEngineHeading = "Engine";
// As many values as there may be. CLI11's own way to ask for that would split "[a,b]".
constexpr int kAnyNumber = 1 << 24;

void add_engine_flags(CLI::App& command, EngineOptions& o) {
  Flags flags(command, kEngineHeading);
  flags.add("-m,--model", o.model, "A folder or a hub name")->option_text("NAME");
  flags.add("--revision", o.revision, "Of a hub name: a branch, a tag or a commit");
  flags.add("--tp,--tensor-parallel-size", o.tensor_parallel_size, "Ranks that share the model");
  flags.add("--dp,--data-parallel-size", o.data_parallel_size, "Replicas of the model");
  flags.add("--etp,--expert-tensor-parallel-size", o.expert_tensor_parallel_size,
            "Ranks that share each expert");
  flags.add("--threads", o.threads, "Per rank (the allowed CPUs, shared among the ranks)");
  flags.add("--dtype", o.dtype, "auto is bfloat16")->option_text("auto|bfloat16|float32");
  flags.add("--quantization", o.quantization, "Of the matrices, while loading");
  flags.add("--seed", o.seed, "Rows without a seed derive theirs from this one (random)");
  flags.add("--max-model-len", o.max_model_len, "Prompt and output tokens (the model's limit)");
  flags.add("--max-num-seqs", o.max_num_seqs, "Samples that run at once in a replica");
  flags.add("--max-num-batched-tokens", o.max_num_batched_tokens,
            "Tokens in one step (512 on a CPU)");
  flags.add("--kv-cache-tokens", o.kv_cache_tokens, "Per replica (what memory allows)");
  flags.add("--gpu-memory-utilization", o.gpu_memory_utilization,
            "The share to take of the free memory (0.9 on a GPU)");
  flags.add("--enable-prefix-caching", o.enable_prefix_caching, "Reuse the KV of shared prefixes");
  flags.add("--enforce-eager", o.enforce_eager, "Launch op by op, not as a graph");
  flags.add("--load-format", o.load_format, "dummy makes up random weights");
  flags.add("--logprobs-mode", o.logprobs_mode, "Which distribution is reported");
  flags.add("--generation-config", o.generation_config,
            "Use the model's sampling settings for chats, always or never");
  flags.add("--enable-eplb", o.enable_eplb, "Move experts to even out the ranks' load");
  flags.add("--num-redundant-experts", o.num_redundant_experts, "Spare slots for busy experts");
  flags.add("--eplb-interval", o.eplb_interval, "Steps between rebalancings (1000)");
  flags.add("--speculative-method", o.speculative_method, "What makes drafts");
  flags.add("--num-speculative-tokens", o.num_speculative_tokens,
            "A step's drafts (mtp 1, ngram 3)");
  flags.add("--lora-modules", o.lora_modules, "Adapters to load: PEFT folders or hub names")
      ->expected(1, kAnyNumber)
      ->allow_extra_args()
      ->option_text("NAME=PATH...");
  flags.add("--trace", o.trace, "Write each rank's ops here, for Perfetto")->option_text("FILE");
  flags.add("--platform", o.platform, "cpu, cuda, auto or a plugin's")->option_text("NAME");
  flags.add("--first-device", o.first_device, "This process's device; workers take the next");
  flags.add("--backend", o.backend, "What carries the collectives")->option_text("NAME");
  flags.add("--external-launcher", o.external_launcher, "Run under torchrun, mpirun or srun");
  flags.add("--timeout", o.timeout, "Seconds that a collective waits for a living peer");
}

void add_chat_flags(CLI::App& command, EngineOptions& o) {
  Flags flags(command, "Chats");
  flags.add("--chat-template", o.chat_template, "A Jinja template in place of the model's")
      ->option_text("FILE");
  flags.add("--chat-template-time", o.chat_template_time, "The time that it prints (the start's)")
      ->option_text("YYYY-MM-DD[Thh:mm:ss]");
}

// Not for the server, which takes only images that are in the request.
void add_image_flags(CLI::App& command, EngineOptions& o) {
  Flags flags(command, "Images");
  flags
      .add("--allowed-local-media-path", o.allowed_local_media_path,
           "Rows may name files here too. May be repeated")
      ->option_text("FOLDER");
  flags
      .add("--allowed-media-domains", o.allowed_media_domains,
           "The hosts that rows may name (all public ones)")
      ->delimiter(',')
      ->option_text("HOST,...|*");
}

void add_sampling_flags(CLI::App& command, RowDefaults& defaults) {
  Flags flags(command, "Sampling");
  for_each_sampling_field(defaults.params, [&](const char* field, auto& member, const char* help) {
    std::string name = field;
    if (name == "seed") return;  // The engine's flag, so that each row gets a seed of its own.
    std::ranges::replace(name, '_', '-');
    flags.add(name == "n" ? "-n,--n" : "--" + name, member, help)
        ->each([&defaults, field](const std::string&) { defaults.given_params.insert(field); });
  });
}

// Under a launcher, only the first process runs a command. The others lend it their ranks.
bool follows(const EngineOptions& options) {
  return options.external_launcher && comm::read_launch_environment().world.rank != 0;
}

int lead_or_follow(const EngineOptions& options, const std::function<int()>& command) {
  if (!follows(options)) return command();
  follow_engine(options);
  return kExitDone;
}

/// All that the command line can set.
struct Arguments {
  EngineOptions engine;
  GenerateOptions generate;
  server::ServerOptions server;
  BenchOptions bench;
  BenchCommOptions bench_comm;
  bool json = false;
  std::function<int()> run;
};

void add_generate(CLI::App& app, Arguments& arguments) {
  GenerateOptions& o = arguments.generate;
  CLI::App& command = *app.add_subcommand("generate", "Complete prompts, or a file of them");
  Flags flags(command, "Options");
  CLI::Option* prompts = flags.add("PROMPT", o.prompts, "Put -- before one that starts with -");
  prompts->expected(kAnyNumber)->option_text("...");
  command.add_flag("--chat", o.defaults.chat, "Treat text prompts as a user's message");
  flags.add("-i,--input", o.input, "JSON, CSV, Parquet or text; - is standard input")
      ->option_text("FILE")
      ->excludes(prompts);
  flags.add("--input-format", o.input_format, "auto goes by the name and first row")
      ->needs("--input");
  flags.add("--prompt-key", o.defaults.prompt_key, "The column of prompts; all others are data")
      ->option_text("NAME")
      ->needs("--input");
  command.add_flag("--keep-prompt", o.defaults.keep_prompt, "Copy each prompt to the output");
  flags.add("--add-generation-prompt", o.defaults.add_generation_prompt,
            "Begin the assistant's turn after a chat");
  flags.add("--image", o.defaults.images, "An image for each PROMPT. May be repeated")
      ->option_text("PATH|URL")
      ->excludes("--input");
  flags.add("--lora", o.defaults.lora, "The adapter of rows that name none")->option_text("NAME");
  flags.add("-o,--output", o.output, "Write JSON Lines here, or NAME.parquet")->option_text("FILE");
  command.add_flag("--resume", o.resume, "Go on with an unfinished output")->needs("--output");
  command.add_flag("--overwrite", o.overwrite, "Replace an existing output")
      ->needs("--output")
      ->excludes("--resume");
  flags.add("--stats", o.stats, "Write times and counters here, as JSON")->option_text("FILE");
  add_sampling_flags(command, o.defaults);
  add_chat_flags(command, arguments.engine);
  add_image_flags(command, arguments.engine);
  add_engine_flags(command, arguments.engine);

  command.callback([&arguments, &command] {
    arguments.generate.names_platform = command.count("--platform") > 0;
    arguments.generate.names_generation_config = command.count("--generation-config") > 0;
    if (arguments.generate.prompts.empty() && !arguments.generate.input) {
      fail<InvalidArgument>("give a prompt, or -i FILE; `-i -` reads standard input");
    }
    arguments.run = [job = arguments.generate, engine = arguments.engine] {
      return lead_or_follow(engine, [&] { return generate(job, engine); });
    };
  });
}

void add_serve(CLI::App& app, Arguments& arguments) {
  server::ServerOptions& o = arguments.server;
  CLI::App& command = *app.add_subcommand("serve", "Serve OpenAI's and SGLang's routes over HTTP");
  Flags flags(command, "Options");
  flags.add("--host", o.host, "The address to listen on");
  flags.add("--port", o.port, "0 takes a free one, and logs it");
  flags.add("--api-key", o.access.api_key, "What clients must send (LOCKSTEP_API_KEY)")
      ->option_text("KEY");
  flags.add("--served-model-name", o.model_name, "What clients call the model (--model)")
      ->option_text("NAME");
  flags.add("--enable-control", o.access.enable_control, "Allow weight updates, sleep and pause");
  flags.add("--max-body-bytes", o.limits.max_body_bytes, "Of any request but a weight upload");
  flags.add("--client-memory-bytes", o.limits.client_memory_bytes,
            "For all clients' bodies, outputs and replies");
  flags.add("--max-logprobs", o.limits.max_logprobs, "Top tokens per position; -1 is no limit");
  flags.add("--max-queued-requests", o.limits.max_queued_requests, "Samples under way at once");
  flags.add("--client-timeout", o.client_timeout, "Seconds that a client may be silent");
  flags.add("--drain-timeout", o.drain_timeout, "Seconds from SIGTERM to aborting requests");
  add_chat_flags(command, arguments.engine);
  add_engine_flags(command, arguments.engine);

  command.callback([&arguments, &command, &o] {
    // As with --api-key "$UNSET": serving without a key is not what was meant.
    if (command.count("--api-key") > 0 && o.access.api_key.empty())
      fail<InvalidArgument>("--api-key is empty");
    if (command.count("--logprobs-mode") > 0)
      o.sglang_logprobs_mode = arguments.engine.logprobs_mode;
    arguments.run = [options = o, engine = arguments.engine] {
      // A launcher passes SIGTERM on to all, and the first process needs the others to drain.
      if (follows(engine)) defer_termination(options.longest_drain());
      return lead_or_follow(engine, [&] { return serve(options, engine); });
    };
  });
}

void add_bench_comm(CLI::App& bench, Arguments& arguments) {
  BenchCommOptions& o = arguments.bench_comm;
  CLI::App& command = *bench.add_subcommand("comm", "Microseconds per all-reduce and all-gather");
  Flags flags(command, "Options");
  flags.add("--ranks", o.ranks, "How many processes to run");
  flags.add("--backend", o.backend, "auto, shm, gloo or a plugin's");
  flags.add("--bytes", o.bytes, "Sizes of each rank's input (4 KiB to 16 MiB)")
      ->delimiter(',')
      ->option_text("N,...");
  command.add_flag("--external-launcher", o.external_launcher, "Be one rank of a launcher's job")
      ->excludes("--ranks");
  command.add_flag("--json", o.json, "Print JSON");
  command.callback([&arguments] {
    arguments.run = [options = arguments.bench_comm] { return bench_comm(options); };
  });
}

void add_bench(CLI::App& app, Arguments& arguments) {
  CLI::App& bench = *app.add_subcommand("bench", "Measure speed")->require_subcommand(1);
  add_bench_comm(bench, arguments);
  CLI::App& command = *bench.add_subcommand("engine", "Tokens per second on fixed workloads");
  Flags flags(command, "Options");
  flags.add("--workloads", arguments.bench.workloads, "Run only these")
      ->delimiter(',')
      ->check(CLI::IsMember(bench_workload_names()))
      ->option_text(fmt::to_string(fmt::join(bench_workload_names(), ",")));
  flags.add("--repeats", arguments.bench.repeats, "Report the median of this many runs");
  flags.add("--roofline", arguments.bench.roofline, "Measure the machine's limits too");
  command.add_flag("--json", arguments.bench.json, "Print JSON");
  add_engine_flags(command, arguments.engine);

  command.callback([&arguments] {
    arguments.run = [options = arguments.bench, engine = arguments.engine] {
      return lead_or_follow(engine, [&] { return bench_engine(options, engine); });
    };
  });
}

void add_info(CLI::App& app, Arguments& arguments) {
  CLI::App& command =
      *app.add_subcommand("info", "Describe this system and, with engine options, their plan");
  command.add_flag("--json", arguments.json, "Print JSON");
  add_engine_flags(command, arguments.engine);

  command.callback([&arguments, &command] {
    const bool wants_plan = std::ranges::any_of(
        command.parse_order(),
        [](const CLI::Option* given) { return given->get_group() == kEngineHeading; });
    const auto engine = wants_plan ? std::optional(arguments.engine) : std::nullopt;
    arguments.run = [engine, json = arguments.json] { return info(engine, json); };
  });
}

std::function<int()> print(std::string text) {
  return [text = std::move(text)] {
    write_report("-", text);
    return kExitDone;
  };
}

}  // namespace

std::function<int()> parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  CLI::App app("LLM inference that gives the same bits on every layout", "lockstep");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", [] { return "lockstep " + system_info().version; });
  app.require_subcommand(0, 1);
  add_generate(app, arguments);
  add_serve(app, arguments);
  add_bench(app, arguments);
  add_info(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    return print(version.what() + std::string("\n"));
  } catch (const CLI::CallForHelp&) {
    return print(app.help());
  } catch (const CLI::ParseError& error) {
    fail<InvalidArgument>("{} (see --help)", error.what());
  }
  if (!arguments.run) fail<InvalidArgument>("give a command\n\n{}", app.help());
  return arguments.run;
}

}  // namespace lockstep::cli
