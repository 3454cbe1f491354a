#include "server/state/metrics.h"

#include <fmt/core.h>

#include <algorithm>

#include "fields/counters.h"

namespace lockstep::server {
namespace {

void describe(std::string_view name, std::string_view type, std::string_view help,
              std::string& out) {
  out += fmt::format("# HELP lockstep_{0} {1}\n# TYPE lockstep_{0} {2}\n", name, help, type);
}

std::string_view type_of(std::string_view name) {
  return name.ends_with("_total") ? "counter" : "gauge";
}

void print_value(std::string_view name, auto value, std::string_view help, std::string& out) {
  describe(name, type_of(name), help, out);
  out += fmt::format("lockstep_{} {}\n", name, value);
}

// Under vLLM's names, by which TRL and routers size their load. They look for a label too.
void print_load(const EngineStats& stats, int64_t kv_tokens, double kv_usage, std::string& out) {
  const auto add = [&](std::string_view name, auto value, std::string_view labels = "") {
    out += fmt::format("# TYPE vllm:{0} {1}\nvllm:{0}{{engine=\"0\"{2}}} {3}\n", name,
                       type_of(name), labels, value);
  };
  add("num_requests_running", stats.running_samples);
  add("num_requests_waiting", stats.waiting_samples);
  add("num_preemptions_total", stats.preemptions);
  add("kv_cache_usage_perc", kv_usage);
  add("cache_config_info", 1, fmt::format(R"(,kv_cache_size_tokens="{}")", kv_tokens));
}

void print_engine(const Engine& engine, std::string& out) {
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    print_value(name, value, help, out);
  };
  const EngineStats stats = engine.stats();

  const int64_t kv_tokens = engine.plan().kv_cache_tokens * std::ssize(stats.requests_per_replica);
  const double kv_usage = stats.kv_usage(engine.plan());
  fields::for_each_row(fields::kCounters, stats, [&](const auto& row, auto value) {
    if (!row.metric.empty()) add(row.metric, value, row.help);
  });
  add("kv_cache_usage_ratio", kv_usage, "The KV that is in use, over the room of all replicas.");
  add("weight_version", engine.weight_version(), "0 at the start, and one more with each update.");
  add("sleeping", int{engine.is_sleeping()}, "1 while the engine sleeps.");
  add("paused", int{engine.is_paused()}, "1 while the engine is paused.");
  print_load(stats, kv_tokens, kv_usage, out);
}

}  // namespace

void Histogram::observe(double seconds) {
  ++counts_[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  sum_ += seconds;
}

void Histogram::print(std::string_view name, std::string_view help, std::string& out) const {
  describe(name, "histogram", help, out);
  int64_t count = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    count += counts_[i];
    const std::string bound = i < kBounds.size() ? fmt::format("{}", kBounds[i]) : "+Inf";
    out += fmt::format("lockstep_{}_bucket{{le=\"{}\"}} {}\n", name, bound, count);
  }
  out += fmt::format("lockstep_{0}_sum {1}\nlockstep_{0}_count {2}\n", name, sum_, count);
}

std::string Metrics::print(const Engine& engine, const MemoryBudget& budget,
                           const ControlTurns& turns) const {
  std::string out;
  print_engine(engine, out);
  print_value("num_requests_queued", queued_samples,
              "Samples that count toward --max-queued-requests.", out);
  print_value("client_memory_bytes", budget.used(), "What counts toward --client-memory-bytes.",
              out);
  print_value("num_requests_waiting_for_memory", budget.waiting(), "They lack room in that.", out);
  print_value("num_control_calls_waiting", turns.waiting(), "They wait for their turn.", out);
  describe("http_requests_total", "counter", "Requests that have ended.", out);
  for (const auto& [labels, count] : requests) {
    out += fmt::format("lockstep_http_requests_total{{route=\"{}\",status=\"{}\"}} {}\n",
                       labels.first, labels.second, count);
  }
  time_to_first_token.print("time_to_first_token_seconds", "From arrival, for each prompt.", out);
  inter_token_latency.print("inter_token_latency_seconds", "Between a prompt's outputs.", out);
  request_latency.print("e2e_request_latency_seconds", "From arrival to a prompt's end.", out);
  return out;
}

}  // namespace lockstep::server
