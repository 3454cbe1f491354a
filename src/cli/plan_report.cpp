#include "cli/plan_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/os/progress.h"
#include "cli/common/engine_command.h"
#include "fields/reports.h"

namespace lockstep::cli {
namespace {

std::string bytes(int64_t count) { return format_bytes(static_cast<double>(count)); }

int64_t most_of(const EnginePlan& plan, int64_t RankPlan::* member) {
  return std::ranges::max(plan.ranks, {}, member).*member;
}

// Rows of cells under their headings, each column as wide as it needs.
class TextTable {
 public:
  using Row = std::vector<std::pair<std::string, std::string>>;

  void add(Row row) { rows_.push_back(std::move(row)); }

  std::string text() const {
    std::vector<std::string> lines(rows_.size() + 1);
    for (size_t column = 0; column < rows_.front().size(); ++column) {
      const std::string& heading = rows_.front()[column].first;
      size_t width = heading.size();
      for (const Row& row : rows_) width = std::max(width, row[column].second.size());
      if (column > 0) width += 2;
      lines[0] += fmt::format("{:>{}}", heading, width);
      for (size_t i = 0; i < rows_.size(); ++i)
        lines[i + 1] += fmt::format("{:>{}}", rows_[i][column].second, width);
    }
    return fmt::format("{}\n", fmt::join(lines, "\n"));
  }

 private:
  std::vector<Row> rows_;
};

std::string model_text(const EnginePlan& plan) {
  return fmt::format(
      "\nmodel          {}\n"
      "architecture   {}, {} parameters, {} tokens\n"
      "dtype          {}{}\n"
      "platform       {}, which {} the same bits\n"
      "max model len  {}\n",
      plan.model_path, plan.architecture, plan.parameters, plan.vocab_size, plan.dtype,
      plan.quantization == "none" ? "" : ", with weights in " + plan.quantization, plan.platform,
      plan.keeps_same_bits ? "keeps" : "does not keep", plan.max_model_len);
}

std::string caches_text(const EnginePlan& plan) {
  std::string text =
      fmt::format("KV cache       up to {} tokens per replica\n", plan.kv_cache_tokens);
  if (plan.sliding_window > 0) {
    text += fmt::format("window cache   up to {} tokens per replica, in windows of {}\n",
                        plan.window_cache_tokens, plan.sliding_window);
  }
  if (plan.recurrent_states > 0)
    text += fmt::format("states         up to {} per replica\n", plan.recurrent_states);
  return text;
}

std::string traffic_text(const Traffic& traffic) {
  if (traffic.exchanges == 0) return "";
  return fmt::format(
      "a token sends  {} within stages, {} to and from experts, {} between stages\n"
      "exchanges      {} in a step\n",
      bytes(traffic.tensor_bytes), bytes(traffic.expert_bytes), bytes(traffic.pipeline_bytes),
      traffic.exchanges);
}

std::string ranks_text(const EnginePlan& plan, bool has_stages) {
  TextTable table;
  for (size_t i = 0; i < plan.ranks.size(); ++i) {
    const RankPlan& rank = plan.ranks[i];
    TextTable::Row row{{"rank", std::to_string(i)}};
    if (has_stages) {
      row.emplace_back("layers",
                       fmt::format("{}-{}", rank.first_layer, rank.first_layer + rank.layers - 1));
    }
    row.insert(row.end(), {{"heads", std::to_string(rank.query_heads)},
                           {"KV heads", std::to_string(rank.kv_heads)},
                           {"weights", bytes(rank.weight_bytes)},
                           {"of experts", bytes(rank.expert_bytes)},
                           {"KV per token", bytes(rank.kv_bytes_per_token)}});
    if (plan.sliding_window > 0) row.emplace_back("in windows", bytes(rank.window_bytes_per_token));
    if (plan.recurrent_states > 0) row.emplace_back("a state", bytes(rank.state_bytes));
    row.emplace_back("scratch", bytes(rank.scratch_bytes));
    table.add(std::move(row));
  }
  return table.text();
}

TextTable::Row layout_row(const LayoutPlan& layout, const EnginePlan& plan) {
  TextTable::Row row{{"DP", std::to_string(layout.data_parallel_size)},
                     {"PP", std::to_string(layout.pipeline_parallel_size)},
                     {"TP", std::to_string(layout.tensor_parallel_size)},
                     {"weights", bytes(most_of(plan, &RankPlan::weight_bytes))},
                     {"KV tokens", std::to_string(plan.kv_cache_tokens)},
                     {"in all", std::to_string(plan.kv_cache_tokens * layout.data_parallel_size)}};
  if (plan.sliding_window > 0)
    row.emplace_back("in windows", std::to_string(plan.window_cache_tokens));
  if (plan.recurrent_states > 0) row.emplace_back("states", std::to_string(plan.recurrent_states));
  row.insert(row.end(), {{"in stages", bytes(plan.traffic.tensor_bytes)},
                         {"experts", bytes(plan.traffic.expert_bytes)},
                         {"between", bytes(plan.traffic.pipeline_bytes)},
                         {"exchanges", std::to_string(plan.traffic.exchanges)}});
  return row;
}

Json::Object report_with_sizes(const LayoutPlan& layout, const EngineOptions& options) {
  Json::Object report = layout.plan ? fields::report_of(*layout.plan) : Json::Object();
  // These are settled only when the ranks meet.
  for (const char* key : {"available_bytes", "ranks_per_device", "chat_template_time"}) {
    std::erase_if(report, [key](const auto& entry) { return entry.first == key; });
  }
  report.emplace_back("tensor_parallel_size", layout.tensor_parallel_size);
  report.emplace_back("data_parallel_size", layout.data_parallel_size);
  report.emplace_back("pipeline_parallel_size", layout.pipeline_parallel_size);
  report.emplace_back("expert_tensor_parallel_size", options.expert_tensor_parallel_size);
  return report;
}

}  // namespace

Json plan_json(const EnginePlan& plan, const EngineOptions& options) {
  return report_with_sizes({options.data_parallel_size, options.pipeline_parallel_size,
                            options.tensor_parallel_size, plan},
                           options);
}

std::string plan_text(const EnginePlan& plan, const EngineOptions& options) {
  std::string text =
      fmt::format("{}layout         {}, threads per rank: {}\n{}{}\n{}", model_text(plan),
                  describe_layout(options), plan.threads, caches_text(plan),
                  traffic_text(plan.traffic), ranks_text(plan, options.pipeline_parallel_size > 1));
  if (options.lora_modules.empty()) return text;
  return text + fmt::format("\nadapters       up to {} per rank\n",
                            bytes(most_of(plan, &RankPlan::adapter_bytes)));
}

Json layouts_json(std::span<const LayoutPlan> layouts, const EngineOptions& options) {
  std::vector<Json::Object> reports;
  for (const LayoutPlan& layout : layouts) {
    Json::Object& report = reports.emplace_back(report_with_sizes(layout, options));
    report.emplace_back("obstacle", layout.plan ? Json() : Json(layout.obstacle));
  }
  return reports;
}

std::string layouts_text(std::span<const LayoutPlan> layouts) {
  const auto fits = [](const LayoutPlan& layout) { return layout.plan.has_value(); };
  const auto first = std::ranges::find_if(layouts, fits);
  if (first == layouts.end()) {
    const LayoutPlan& last = layouts.back();
    return fmt::format("\nNo layout fits. With DP {} x PP {} x TP {}, {}.\n",
                       last.data_parallel_size, last.pipeline_parallel_size,
                       last.tensor_parallel_size, last.obstacle);
  }
  TextTable table;
  for (const LayoutPlan& layout : layouts) {
    if (layout.plan) table.add(layout_row(layout, *layout.plan));
  }
  return fmt::format(
      "{}layouts        {} of {} fit devices with {} available\n\n{}\n"
      "The weights are those of the fullest rank, and the caches those of one replica.\n"
      "The last columns have the bytes that a token sends, and the exchanges in a step.\n",
      model_text(*first->plan), std::ranges::count_if(layouts, fits), layouts.size(),
      bytes(first->plan->available_bytes), table.text());
}

}  // namespace lockstep::cli
