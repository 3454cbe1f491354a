#include "cli/bench/op_table.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep::cli {
namespace {

constexpr const char* kRow = "  {:<8} {:<17} {:>8} {:>6} {:>8} {:>6} {:>9}\n";

std::string op_table(const Json& workload) {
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
    const Json& share = op["roofline_share"];
    text +=
        row(op["phase"].as_string(), op["op"].as_string(), seconds, rate("flops"), rate("bytes"),
            share.is_null() ? "" : fmt::format("{:.0f}%", 100 * share.as_double()));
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

Json with_roofline_shares(const Json& ops, const Roofline& limits, int ranks) {
  Json::Array shared = ops.as_array();
  for (Json& op : shared) {
    const double flops = op["flops"].as_double();
    if (flops == 0) continue;
    const double least =
        std::max(flops / limits.flops, op["bytes"].as_double() / limits.bytes_per_second);
    op.set("roofline_share", ranks * least / op["seconds"].as_double());
  }
  return shared;
}

std::string op_tables(const Json& report) {
  std::string text;
  for (const auto& [name, workload] : report["workloads"].as_object()) {
    if (workload["ops"].as_array().empty()) continue;
    text += fmt::format("\n{}, on rank 0\n{}", name, op_table(workload));
  }
  return text;
}

}  // namespace lockstep::cli
