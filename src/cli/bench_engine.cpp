#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/mailbox.h"
#include "base/progress.h"
#include "cli/commands.h"
#include "cli/op_table.h"
#include "cli/option_names.h"
#include "cli/output.h"
#include "cli/rates.h"
#include "cli/resident_memory.h"
#include "cli/stopwatch.h"
#include "lockstep/engine.h"

namespace lockstep::cli {
namespace {

enum class Measure {
  kPromptTokens,  ///< Per second of the whole job.
  kNewTokens,     ///< Likewise.
  kDecoding,      ///< New tokens per second, while all streams decode.
};

struct Workload {
  const char* name;
  int prompts;
  int prompt_tokens;
  int samples;
  int new_tokens;
  Measure measure;
};

// A stream's first token comes from its prefill, so 128 decode steps make 129.
constexpr Workload kWorkloads[] = {
    {"prefill", 1, 512, 1, 1, Measure::kPromptTokens},
    {"decode1", 1, 128, 1, 129, Measure::kDecoding},
    {"decode8", 8, 128, 1, 129, Measure::kDecoding},
    {"decode64", 64, 128, 1, 129, Measure::kDecoding},
    {"rollout", 64, 128, 1, 128, Measure::kNewTokens},
    {"group", 8, 512, 8, 128, Measure::kNewTokens},
};
constexpr Workload kWarmUp = {"warm-up", 1, 16, 1, 2, Measure::kNewTokens};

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
  int64_t kv_bytes_per_token = 0;
  for (const RankPlan& rank : plan.ranks) {
    weight_bytes += rank.weight_bytes;
    kv_bytes_per_token += rank.kv_bytes_per_token;
  }
  kv_bytes_per_token /= options.data_parallel_size;
  return Json::Object{
      {"model", options.model},
      {"dtype", plan.dtype},
      {"quantization", name_of(options.quantization, kQuantizations)},
      {"kernel_set", plan.kernel_set},
      {"tensor_parallel_size", options.tensor_parallel_size},
      {"data_parallel_size", options.data_parallel_size},
      {"threads", plan.threads},
      {"load_seconds", load_seconds},
      {"workloads", std::move(workloads)},
      {"cached_tokens", stats.cached_tokens},
      {"preemptions", stats.preemptions},
      {"weight_bytes", weight_bytes},
      {"peak_kv_bytes", stats.peak_kv_tokens * kv_bytes_per_token},
      {"peak_resident_bytes", peak_resident_bytes()},
  };
}

std::string report_text(const Json& report) {
  const auto bytes = [&](const char* key) { return format_bytes(report[key].as_double()); };
  const std::string& quantization = report["quantization"].as_string();
  std::string text = fmt::format(
      "{}, {}{}, {} kernels, DP {} x TP {}, threads per rank: {}\n\n{:<10} {:>10} {:>9}\n",
      report["model"].as_string(), report["dtype"].as_string(),
      quantization == "none" ? "" : " with " + quantization, report["kernel_set"].as_string(),
      report["data_parallel_size"].as_int(), report["tensor_parallel_size"].as_int(),
      report["threads"].as_int(), "workload", "tokens/s", "seconds");
  for (const auto& [name, result] : report["workloads"].as_object()) {
    const Json& rate = result["tokens_per_second"];
    const std::string shown = rate.is_null() ? "-" : fmt::format("{:.1f}", rate.as_double());
    text += fmt::format("{:<10} {:>10} {:>9.3f}\n", name, shown, result["seconds"].as_double());
  }
  text += op_tables(report);
  return text + fmt::format("\nloaded in {:.2f} s; weights {}, peak KV {}, peak resident {}\n",
                            report["load_seconds"].as_double(), bytes("weight_bytes"),
                            bytes("peak_kv_bytes"), bytes("peak_resident_bytes"));
}

}  // namespace

std::vector<std::string> bench_workload_names() {
  std::vector<std::string> names;
  for (const Workload& work : kWorkloads) names.emplace_back(work.name);
  return names;
}

int bench_engine(const BenchOptions& options, const EngineOptions& engine_options) {
  if (options.repeats < 1) fail<InvalidArgument>("--repeats must be at least 1");
  const Stopwatch loading;
  Engine engine(engine_options);
  const double load_seconds = loading.seconds();

  Bench bench(engine);
  bench.run(kWarmUp);
  Json::Object results;
  for (const Workload& work : kWorkloads) {
    if (options.workloads.empty() || std::ranges::count(options.workloads, work.name) > 0) {
      results.emplace_back(work.name, measure(engine, bench, work, options.repeats));
    }
  }
  Json report = report_json(engine, engine_options, load_seconds, std::move(results));
  if (options.roofline && engine_options.platform == "cpu" && !engine_options.external_launcher) {
    const Roofline roofline = measure_roofline(engine_options);
    report.set("roofline", Json::Object{{"bytes_per_second", roofline.bytes_per_second},
                                        {"flops", roofline.flops}});
  }
  write_report("-", options.json ? report.dump(2) + '\n' : report_text(report));
  return kExitDone;
}

}  // namespace lockstep::cli
