#include "cli/info.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json/json.h"
#include "base/os/progress.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/stream.h"
#include "fields/reports.h"

namespace lockstep::cli {
namespace {

Json system_json(const SystemInfo& system) {
  return Json::Object{
      {"version", system.version},
      {"kernel_set", system.kernel_set},
      {"kernel_sets", system.kernel_sets},
      {"platforms", system.platforms},
      {"backends", system.backends},
      {"cpus", system.cpus},
      {"available_memory_bytes", system.available_memory_bytes},
  };
}

Json plan_json(const EnginePlan& plan, const EngineOptions& options) {
  Json::Object report = fields::report_of(plan);
  // These are settled only when the ranks meet.
  for (const char* key : {"available_bytes", "ranks_per_device", "chat_template_time"}) {
    std::erase_if(report, [key](const auto& entry) { return entry.first == key; });
  }
  report.emplace_back("tensor_parallel_size", options.tensor_parallel_size);
  report.emplace_back("data_parallel_size", options.data_parallel_size);
  report.emplace_back("expert_tensor_parallel_size", options.expert_tensor_parallel_size);
  return report;
}

std::string bytes(int64_t count) { return format_bytes(static_cast<double>(count)); }

std::string system_text(const SystemInfo& system) {
  return fmt::format(
      "lockstep {}\n"
      "kernel set     {} (this CPU runs {})\n"
      "platforms      {}\n"
      "backends       {}\n"
      "CPUs           {}\n"
      "free memory    {}\n",
      system.version, system.kernel_set, fmt::join(system.kernel_sets, ", "),
      fmt::join(system.platforms, ", "), fmt::join(system.backends, ", "), system.cpus,
      bytes(system.available_memory_bytes));
}

std::string plan_text(const EnginePlan& plan, const EngineOptions& options) {
  std::string text = fmt::format(
      "\nmodel          {}\n"
      "architecture   {}, {} parameters, {} tokens\n"
      "dtype          {}\n"
      "platform       {}, which {} the same bits\n"
      "max model len  {}\n"
      "layout         DP {} x TP {}, threads per rank: {}\n"
      "KV cache       up to {} tokens per replica\n\n",
      plan.model_path, plan.architecture, plan.parameters, plan.vocab_size, plan.dtype,
      plan.platform, plan.keeps_same_bits ? "keeps" : "does not keep", plan.max_model_len,
      options.data_parallel_size, options.tensor_parallel_size, plan.threads, plan.kv_cache_tokens);
  constexpr const char* kRow = "{:>4} {:>6} {:>9} {:>10} {:>11} {:>13} {:>10}\n";
  text += fmt::format(kRow, "rank", "heads", "KV heads", "weights", "of experts", "KV per token",
                      "scratch");
  for (size_t i = 0; i < plan.ranks.size(); ++i) {
    const RankPlan& rank = plan.ranks[i];
    text += fmt::format(kRow, i, rank.query_heads, rank.kv_heads, bytes(rank.weight_bytes),
                        bytes(rank.expert_bytes), bytes(rank.kv_bytes_per_token),
                        bytes(rank.scratch_bytes));
  }
  if (!options.lora_modules.empty()) {
    text += fmt::format(
        "\nadapters       up to {} per rank\n",
        bytes(std::ranges::max(plan.ranks, {}, &RankPlan::adapter_bytes).adapter_bytes));
  }
  return text;
}

int info(const std::optional<EngineOptions>& engine_options, bool json) {
  const SystemInfo system = system_info();
  Json report = system_json(system);
  std::string text = system_text(system);
  if (engine_options) {
    const EnginePlan plan = plan_engine(*engine_options);
    report.set("plan", plan_json(plan, *engine_options));
    text += plan_text(plan, *engine_options);
  }
  write_report("-", json ? report.dump(2) + '\n' : text);
  return kExitDone;
}

}  // namespace

void add_info(Command program) {
  Command command =
      program.add_command("info", "Describe this system and, with engine options, their plan");
  const auto json = std::make_shared<bool>();
  const auto engine = std::make_shared<EngineOptions>();
  command.add_switch("--json", *json, "Print JSON");
  add_engine_flags(command, *engine);

  command.set_action([command, json, engine] {
    const bool wants_plan = command.was_any_given_under(kEngineHeading);
    return info(wants_plan ? std::optional(*engine) : std::nullopt, *json);
  });
}

}  // namespace lockstep::cli
