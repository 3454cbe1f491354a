#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/json/json.h"
#include "base/mailbox.h"
#include "base/os/log.h"
#include "base/os/progress.h"
#include "cli/bench/bench.h"
#include "cli/bench/model_cost.h"
#include "cli/bench/op_table.h"
#include "cli/bench/rates.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/resident_memory.h"
#include "cli/common/stopwatch.h"
#include "cli/common/stream.h"
#include "fields/enum_names.h"
#include "lockstep/engine.h"

namespace lockstep::cli {
namespace {

constexpr Workload kWarmUp = {"warm-up", 1, 16, 1, 2, Measure::kNewTokens};
constexpr std::string_view kGpuPlatforms[] = {"cuda", "torch:cuda", "torch:npu"};

struct BenchOptions {
  std::vector<std::string> workloads;  ///< Empty for the platform's usual ones.
  bool roofline = true;
  int repeats = 3;
  bool json = false;
};

struct Run {
  double seconds = 0;
  std::optional<double> tokens_per_second;  ///< Empty if it could not be measured.
};

class Bench {
 public:
  explicit Bench(Engine& engine) : engine_(engine), random_(engine.seed()) {}

  Run run(const Workload& work) {
    if (work.prompt_tokens + work.new_tokens > engine_.plan().max_model_len) {
      fail<InvalidArgument>("{} needs {} tokens, but max_model_len is {}", work.name,
                            work.prompt_tokens + work.new_tokens, engine_.plan().max_model_len);
    }
    const std::vector<std::vector<Arrival>> streams = run_to_end(make_requests(work));
    Run result;
    int64_t tokens = 0;
    for (const std::vector<Arrival>& stream : streams) {
      result.seconds = std::max(result.seconds, stream.back().seconds);
      tokens += work.measure == Measure::kPromptTokens ? work.prompt_tokens : stream.back().tokens;
    }
    result.tokens_per_second = work.measure == Measure::kDecoding
                                   ? joint_decode_rate(streams)
                                   : static_cast<double>(tokens) / result.seconds;
    return result;
  }

 private:
  // New prompts each time, so that the prefix cache finds nothing.
  std::vector<Request> make_requests(const Workload& work) {
    std::uniform_int_distribution<TokenId> any_token(0, engine_.plan().vocab_size - 1);
    std::vector<Request> requests;
    for (int i = 0; i < work.prompts; ++i) {
      std::vector<TokenId> prompt(work.prompt_tokens);
      for (TokenId& token : prompt) token = any_token(random_);
      const SamplingParams params{.n = work.samples,
                                  .temperature = 0.8,
                                  .top_p = 0.95,
                                  .max_tokens = work.new_tokens,
                                  .ignore_eos = true};
      requests.push_back({std::move(prompt), params, work.measure == Measure::kDecoding});
    }
    return requests;
  }

  // The callbacks only take notes: waking this thread at each token would disturb the ranks.
  std::vector<std::vector<Arrival>> run_to_end(std::vector<Request> requests) {
    struct Shared {
      Stopwatch clock;
      std::vector<std::vector<Arrival>> streams;
      Mailbox<RequestOutput> ends;
    };
    const auto shared = std::make_shared<Shared>();
    shared->streams.resize(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      engine_.submit(std::move(requests[i]), [shared, i](RequestOutput output) {
        std::vector<Arrival>& stream = shared->streams[i];
        int64_t tokens = stream.empty() ? 0 : stream.back().tokens;
        for (const CompletionOutput& sample : output.outputs)
          tokens += std::ssize(sample.token_ids);
        if (tokens > 0) stream.push_back({shared->clock.seconds(), tokens});
        if (output.status != RequestStatus::kRunning) shared->ends.push(std::move(output));
      });
    }
    for (size_t i = 0; i < requests.size(); ++i) {
      const RequestOutput last = shared->ends.pop().value();
      if (last.status != RequestStatus::kFinished) throw EngineError(last.error);
    }
    return shared->streams;
  }

  Engine& engine_;
  std::mt19937_64 random_;
};

Json measure(Engine& engine, Bench& bench, const Workload& work, int repeats) {
  const EngineStats before = engine.stats();
  std::vector<double> rates;
  std::vector<double> seconds;
  for (int repeat = 1; repeat <= repeats; ++repeat) {
    const Run run = bench.run(work);
    seconds.push_back(run.seconds);
    if (run.tokens_per_second) {
      log::info("{} {}/{}: {:.1f} tokens/s", work.name, repeat, repeats, *run.tokens_per_second);
      rates.push_back(*run.tokens_per_second);
    } else {
      log::warning("{} {}/{}: no rate, since the streams never all ran at once", work.name, repeat,
                   repeats);
    }
  }
  const Json rate = rates.empty() ? Json() : Json(median(rates));
  return Json::Object{{"tokens_per_second", rate},
                      {"seconds", median(seconds)},
                      {"runs", rates},
                      {"mean_seconds", std::reduce(seconds.begin(), seconds.end()) / repeats},
                      {"ops", ops_between(before, engine.stats(), repeats)}};
}

Json report_json(const Engine& engine, const EngineOptions& options, double load_seconds,
                 Json::Object workloads) {
  const EnginePlan& plan = engine.plan();
  const EngineStats stats = engine.stats();
  int64_t weight_bytes = 0;
  int64_t peak_kv_bytes = 0;
  for (const RankPlan& rank : plan.ranks) {
    weight_bytes += rank.weight_bytes;
    peak_kv_bytes += stats.peak_kv_tokens * rank.kv_bytes_per_token +
                     stats.peak_window_tokens * rank.window_bytes_per_token +
                     stats.peak_recurrent_states * rank.state_bytes;
  }

  return Json::Object{
      {"model", options.model},
      {"platform", options.platform},
      {"dtype", plan.dtype},
      {"quantization", plan.quantization},
      {"kernel_set", plan.kernel_set},
      {"tensor_parallel_size", options.tensor_parallel_size},
      {"data_parallel_size", options.data_parallel_size},
      {"pipeline_parallel_size", options.pipeline_parallel_size},
      {"threads", plan.threads},
      {"load_seconds", load_seconds},
      {"workloads", std::move(workloads)},
      {"cached_tokens", stats.cached_tokens},
      {"preemptions", stats.preemptions},
      {"weight_bytes", weight_bytes},
      {"peak_kv_bytes", peak_kv_bytes / options.data_parallel_size},
      {"peak_resident_bytes", peak_resident_bytes()},
  };
}

// Of a platform that times no ops, this is all that shows how near the limits it comes.
void add_workload_rooflines(const ModelCost& cost, const Roofline& limits, Json& report) {
  Json results = report["workloads"];
  for (const Workload& work : kWorkloads) {
    Json result = results[work.name];
    if (result.is_null()) continue;
    result.set("roofline_tokens_per_second", cost.best_rate(work, limits));
    const Json rate = result["tokens_per_second"];
    if (work.measure == Measure::kDecoding && work.prompts == 1 && !rate.is_null()) {
      // One stream uses one stage of one replica at a time.
      const double one_stage = limits.bytes_per_second / report["data_parallel_size"].as_double() /
                               report["pipeline_parallel_size"].as_double();
      result.set("bandwidth_share", rate.as_double() * cost.step_bytes() / one_stage);
    }
    results.set(work.name, std::move(result));
  }
  report.set("workloads", std::move(results));
}

void add_rooflines(const EnginePlan& plan, const EngineOptions& options, Json& report) {
  Roofline limits;
  try {
    limits = measure_roofline(options);
  } catch (const InvalidArgument& error) {
    log::info("{}", error.what());
    return;
  }
  report.set("roofline",
             Json::Object{{"bytes_per_second", limits.bytes_per_second}, {"flops", limits.flops}});
  if (options.platform == "cpu") return;
  if (const auto cost = ModelCost::of(plan, options)) add_workload_rooflines(*cost, limits, report);
}

std::string rates_text(const Json& report) {
  const auto shown = [](const Json& rate) {
    return rate.is_null() ? "-" : fmt::format("{:.1f}", rate.as_double());
  };
  std::string rows;
  bool has_rooflines = false;
  for (const auto& [name, result] : report["workloads"].as_object()) {
    rows += fmt::format("{:<11} {:>10} {:>9.3f}", name, shown(result["tokens_per_second"]),
                        result["seconds"].as_double());
    if (const Json& best = result["roofline_tokens_per_second"]; !best.is_null()) {
      has_rooflines = true;
      rows += fmt::format(" {:>12}", shown(best));
    }
    if (const Json& share = result["bandwidth_share"]; !share.is_null())
      rows +=
          fmt::format("  reads the weights at {:.0f}% of the bandwidth", 100 * share.as_double());
    rows += '\n';
  }
  return fmt::format("{:<11} {:>10} {:>9}{}\n{}", "workload", "tokens/s", "seconds",
                     has_rooflines ? fmt::format(" {:>12}", "roofline") : "", rows);
}

std::string report_text(const Json& report, const EngineOptions& options) {
  const auto bytes = [&](const char* key) { return format_bytes(report[key].as_double()); };
  const std::string& quantization = report["quantization"].as_string();
  std::string text = fmt::format(
      "{}, {}{}, {} kernels, {}, threads per rank: {}\n\n", report["model"].as_string(),
      report["dtype"].as_string(), quantization == "none" ? "" : " with " + quantization,
      report["kernel_set"].as_string(), describe_layout(options), report["threads"].as_int());
  text += rates_text(report) + op_tables(report);
  if (const Json& roofline = report["roofline"]; !roofline.is_null()) {
    text += fmt::format("\nroofline of {}: {:.0f} GFLOP/s, {:.1f} GB/s\n",
                        report["platform"].as_string() == "cpu" ? "all threads" : "a device a rank",
                        roofline["flops"].as_double() / 1e9,
                        roofline["bytes_per_second"].as_double() / 1e9);
  }
  return text + fmt::format("\nloaded in {:.2f} s; weights {}, peak KV {}, peak resident {}\n",
                            report["load_seconds"].as_double(), bytes("weight_bytes"),
                            bytes("peak_kv_bytes"), bytes("peak_resident_bytes"));
}

bool is_wanted(const Workload& work, const BenchOptions& options, bool on_gpu) {
  if (!options.workloads.empty()) return std::ranges::count(options.workloads, work.name) > 0;
  return work.default_on != (on_gpu ? DefaultOn::kCpu : DefaultOn::kGpu);
}

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const Workload& work : kWorkloads) names.emplace_back(work.name);
  return names;
}

int bench_engine(const BenchOptions& options, EngineOptions engine_options) {
  if (options.repeats < 1) fail<InvalidArgument>("--repeats must be at least 1");
  const Stopwatch loading;
  Engine engine(engine_options);
  const double load_seconds = loading.seconds();
  const EnginePlan plan = engine.plan();
  engine_options.platform = plan.platform;
  const bool on_gpu = std::ranges::count(kGpuPlatforms, engine_options.platform) > 0;

  Bench bench(engine);
  bench.run(kWarmUp);
  Json::Object results;
  for (const Workload& work : kWorkloads) {
    if (!is_wanted(work, options, on_gpu)) continue;
    if (on_gpu) bench.run(work);  // Its clocks and caches take a moment.
    results.emplace_back(work.name, measure(engine, bench, work, options.repeats));
  }
  Json report = report_json(engine, engine_options, load_seconds, std::move(results));
  if (options.roofline && !engine_options.external_launcher) {
    engine.shutdown();  // It may hold nearly all of a device's memory.
    add_rooflines(plan, engine_options, report);
  }
  write_report("-", options.json ? report.dump(2) + '\n' : report_text(report, engine_options));
  return kExitDone;
}

}  // namespace

void add_bench_engine(Command bench) {
  Command command = bench.add_command("engine", "Tokens per second on fixed workloads");
  const auto o = std::make_shared<BenchOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  command.add("--workloads", o->workloads, "Run only these")
      .splits_at_commas()
      .takes_only(workload_names());
  command.add("--repeats", o->repeats, "Report the median of this many runs");
  command.add("--roofline", o->roofline, "Measure the machine's limits too");
  command.add_switch("--json", o->json, "Print JSON");
  add_engine_flags(command, *engine);
  command.set_action(
      [o, engine] { return lead_or_follow(*engine, [&] { return bench_engine(*o, *engine); }); });
}

}  // namespace lockstep::cli
