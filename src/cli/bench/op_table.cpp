#include "cli/bench/op_table.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep::cli {
namespace {

constexpr const char* kRow = "  {:<8} {:<17} {:>8} {:>6} {:>8} {:>6} {:>9}\n";

// The share of its time that an op would need at the tighter of the two limits.
std::string share_of_roofline(const Json& op, const Json& report) {
  const Json& roofline = report["roofline"];
  if (roofline.is_null() || op["flops"].as_double() == 0) return "";
  const double ranks = report["tensor_parallel_size"].as_double() *
                       report["data_parallel_size"].as_double() *
                       report["pipeline_parallel_size"].as_double();
  const double least = std::max(op["flops"].as_double() / roofline["flops"].as_double(),
                                op["bytes"].as_double() / roofline["bytes_per_second"].as_double());
  return fmt::format("{:.0f}%", 100 * ranks * least / op["seconds"].as_double());
}

std::string op_table(const Json& workload, const Json& report) {
  const std::vector<Json>& ops = workload["ops"].as_array();
  const double total = workload["mean_seconds"].as_double();
  const auto row = [&](std::string_view phase, std::string_view name, double seconds,
                       const auto&... rest) {
    return fmt::format(kRow, phase, name, fmt::format("{:.3f}", seconds),
                       fmt::format("{:.1f}%", 100 * seconds / total), rest...);
  };
  std::string text =
      fmt::format(kRow, "steps of", "op", "seconds", "share", "GFLOP/s", "GB/s", "roofline");
  double rest = total;
  for (const Json& op : ops) {
    const double seconds = op["seconds"].as_double();
    const auto rate = [&](const char* key) {
      return op[key].as_double() > 0 ? fmt::format("{:.0f}", op[key].as_double() / seconds / 1e9)
                                     : "";
    };
    text += row(op["phase"].as_string(), op["op"].as_string(), seconds, rate("flops"),
                rate("bytes"), share_of_roofline(op, report));
    rest -= seconds;
  }
  return text + row("", "outside the ops", rest, "", "", "");
}

}  // namespace

Json ops_between(const EngineStats& before, const EngineStats& after, int runs) {
  // Kinds are only ever added, at the end.
  std::vector<OpTime> times = after.op_times;
  for (size_t i = 0; i < before.op_times.size(); ++i) {
    times[i].seconds -= before.op_times[i].seconds;
    times[i].flops -= before.op_times[i].flops;
    times[i].bytes -= before.op_times[i].bytes;
  }
  std::ranges::sort(times, std::greater(),
                    [](const OpTime& time) { return std::pair(time.in_prefill, time.seconds); });
  Json::Array ops;
  for (const OpTime& time : times) {
    if (time.seconds == 0) continue;
    ops.emplace_back(Json::Object{{"phase", time.in_prefill ? "prefill" : "decode"},
                                  {"op", time.op},
                                  {"seconds", time.seconds / runs},
                                  {"flops", time.flops / runs},
                                  {"bytes", time.bytes / runs}});
  }
  return ops;
}

std::string op_tables(const Json& report) {
  std::string text;
  for (const auto& [name, workload] : report["workloads"].as_object()) {
    if (workload["ops"].as_array().empty()) continue;
    text += fmt::format("\n{}, on rank 0\n{}", name, op_table(workload, report));
  }
  return text;
}

}  // namespace lockstep::cli
