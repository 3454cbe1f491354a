#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/json/json.h"
#include "base/os/log.h"
#include "base/os/progress.h"
#include "cli/bench/bench.h"
#include "cli/bench/model_cost.h"
#include "cli/bench/op_table.h"
#include "cli/bench/rates.h"
#include "cli/bench/workload_runner.h"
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
  double scale = 1;
  bool list = false;
  bool json = false;
};

Json measure(Engine& engine, WorkloadRunner& runner, const Workload& work, int repeats) {
  const EngineStats before = engine.stats();
  std::vector<double> rates;
  std::vector<double> seconds;
  for (int repeat = 1; repeat <= repeats; ++repeat) {
    const WorkloadRunner::Timing run = runner.run();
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
  const EngineStats after = engine.stats();
  const auto per_run = [&](int64_t EngineStats::* counter) {
    return (after.*counter - before.*counter) / repeats;
  };
  return Json::Object{{"tokens_per_second", rate},
                      {"seconds", median(seconds)},
                      {"runs", rates},
                      {"mean_seconds", std::reduce(seconds.begin(), seconds.end()) / repeats},
                      {"steps", per_run(&EngineStats::steps)},
                      {"prompt_tokens", per_run(&EngineStats::prompt_tokens)},
                      {"generated_tokens", per_run(&EngineStats::generated_tokens)},
                      {"computed_tokens", per_run(&EngineStats::computed_tokens)},
                      {"ops", ops_between(before, after, repeats)}};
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
      {"kv_cache_dtype", plan.kv_cache_dtype},
      {"speculative_method", name_of(options.speculative_method)},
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

void add_job_roofline(const ModelCost& cost, const Workload& work, const Roofline& limits,
                      const EngineOptions& options, Json& result) {
  const double seconds = cost.least_seconds(work, limits);
  const double best_rate = static_cast<double>(work.counted_tokens()) / seconds;
  result.set("roofline_seconds", seconds);
  result.set("roofline_tokens_per_second", best_rate);
  if (result["tokens_per_second"].is_null()) return;
  const double rate = result["tokens_per_second"].as_double();
  result.set("roofline_share", rate / best_rate);
  if (work.measure != Measure::kDecoding || work.prompts > 1) return;
  // One stream uses one stage of one replica at a time.
  const double one_stage =
      limits.bytes_per_second / options.data_parallel_size / options.pipeline_parallel_size;
  result.set("bandwidth_share", rate * cost.step_bytes() / one_stage);
}

void add_rooflines(const EnginePlan& plan, const EngineOptions& options,
                   const std::vector<Workload>& workloads, Json& report) {
  Roofline limits;
  try {
    limits = measure_roofline(options);
  } catch (const InvalidArgument& error) {
    log::info("{}", error.what());
    return;
  }
  report.set("roofline",
             Json::Object{{"bytes_per_second", limits.bytes_per_second}, {"flops", limits.flops}});
  const std::optional<ModelCost> cost = ModelCost::of(plan, options);
  Json results = report["workloads"];
  for (const Workload& work : workloads) {
    Json result = results[work.name];
    result.set("ops", with_roofline_shares(result["ops"], limits, options.world_size()));
    if (cost) add_job_roofline(*cost, work, limits, options, result);
    results.set(work.name, std::move(result));
  }
  report.set("workloads", std::move(results));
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
    if (const Json& share = result["roofline_share"]; !share.is_null())
      rows += fmt::format(" {:>6.0f}%", 100 * share.as_double());
    if (const Json& share = result["bandwidth_share"]; !share.is_null())
      rows +=
          fmt::format("  reads the weights at {:.0f}% of the bandwidth", 100 * share.as_double());
    rows += '\n';
  }
  return fmt::format("{:<11} {:>10} {:>9}{}\n{}", "workload", "tokens/s", "seconds",
                     has_rooflines ? fmt::format(" {:>12} {:>7}", "roofline", "reached") : "",
                     rows);
}

std::string report_text(const Json& report, const EngineOptions& options) {
  const auto bytes = [&](const char* key) { return format_bytes(report[key].as_double()); };
  const std::string& quantization = report["quantization"].as_string();
  std::string text = fmt::format(
      "{}, {}{}{}, {} kernels, {}, threads per rank: {}\n\n", report["model"].as_string(),
      report["dtype"].as_string(), quantization == "none" ? "" : " with " + quantization,
      report["kv_cache_dtype"] == Json("auto") ? "" : ", fp8 KV cache",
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
  return work.default_on == DefaultOn::kBoth ||
         work.default_on == (on_gpu ? DefaultOn::kGpu : DefaultOn::kCpu);
}

// All are checked before the first runs, since some take minutes.
std::vector<Workload> choose_workloads(const BenchOptions& options, const EnginePlan& plan,
                                       bool on_gpu) {
  std::vector<Workload> chosen;
  for (const Workload& whole : kWorkloads) {
    if (!is_wanted(whole, options, on_gpu)) continue;
    const Workload& work = chosen.emplace_back(whole.scaled(options.scale));
    if (work.longest() > plan.max_model_len) {
      fail<InvalidArgument>("{} needs {} tokens, but max_model_len is {}; --scale shortens it",
                            work.name, work.longest(), plan.max_model_len);
    }
  }
  return chosen;
}

int list_workloads(const BenchOptions& options) {
  Json::Object list;
  for (const Workload& work : kWorkloads) {
    if (options.workloads.empty() || is_wanted(work, options, false))
      list.emplace_back(work.name, work.scaled(options.scale).to_json());
  }
  write_report("-", Json(std::move(list)).dump() + '\n');
  return kExitDone;
}

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const Workload& work : kWorkloads) names.emplace_back(work.name);
  return names;
}

int bench_engine(const BenchOptions& options, EngineOptions engine_options) {
  const Stopwatch loading;
  Engine engine(engine_options);
  const double load_seconds = loading.seconds();
  const EnginePlan plan = engine.plan();
  engine_options.platform = plan.platform;
  const bool on_gpu = std::ranges::count(kGpuPlatforms, engine_options.platform) > 0;

  const std::vector<Workload> workloads = choose_workloads(options, plan, on_gpu);
  std::mt19937_64 random(engine.seed());
  WorkloadRunner(engine, kWarmUp, random).run();
  Json::Object results;
  for (const Workload& work : workloads) {
    WorkloadRunner runner(engine, work, random);
    if (on_gpu) runner.run();  // Its clocks and caches take a moment.
    results.emplace_back(work.name, measure(engine, runner, work, options.repeats));
  }
  Json report = report_json(engine, engine_options, load_seconds, std::move(results));
  report.set("scale", options.scale);
  if (options.roofline && !engine_options.external_launcher) {
    engine.shutdown();  // It may hold nearly all of a device's memory.
    add_rooflines(plan, engine_options, workloads, report);
  }
  write_report("-", options.json ? report.dump(2) + '\n' : report_text(report, engine_options));
  return kExitDone;
}

}  // namespace

void add_bench_engine(Command bench) {
  Command command = bench.add_command("engine", "Tokens per second on fixed workloads");
  const auto o = std::make_shared<BenchOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  // A random model repeats itself, so drafts would flatter it.
  engine->speculative_method = SpeculativeMethod::kNone;
  command.add("--workloads", o->workloads, "Run only these")
      .splits_at_commas()
      .takes_only(workload_names());
  command.add("--repeats", o->repeats, "Report the median of this many runs");
  command.add("--scale", o->scale, "Shorten prompts and samples to this share");
  command.add("--roofline", o->roofline, "Measure the machine's limits too");
  command.add_switch("--list", o->list, "Print the workloads as JSON, and run nothing");
  command.add_switch("--json", o->json, "Print JSON");
  add_engine_flags(command, *engine);
  command.set_action([o, engine] {
    if (o->repeats < 1) fail<InvalidArgument>("--repeats must be at least 1");
    if (!(o->scale > 0 && o->scale <= 1))
      fail<InvalidArgument>("--scale must be above 0 and at most 1");
    if (o->list) return list_workloads(*o);
    return lead_or_follow(*engine, [&] { return bench_engine(*o, *engine); });
  });
}

}  // namespace lockstep::cli
