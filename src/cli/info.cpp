#include "cli/info.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json/json.h"
#include "base/os/progress.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/stream.h"
#include "cli/plan_report.h"

namespace lockstep::cli {
namespace {

struct InfoOptions {
  std::optional<int> devices;
  std::optional<double> device_memory;  ///< In GB.
  bool json = false;
};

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
      format_bytes(static_cast<double>(system.available_memory_bytes)));
}

int info(const InfoOptions& wanted, const std::optional<EngineOptions>& engine) {
  const SystemInfo system = system_info();
  Json report = system_json(system);
  std::string text = system_text(system);
  std::optional<int64_t> device_bytes;
  if (const std::optional<double> gigabytes = wanted.device_memory) {
    if (!(*gigabytes > 0 && *gigabytes <= 1e6))
      fail<InvalidArgument>("--device-memory is in GB, and must be above 0 and at most a million");
    device_bytes = static_cast<int64_t>(*gigabytes * 1e9);
  }
  if (wanted.devices) {
    const std::vector<LayoutPlan> layouts = plan_layouts(*engine, *wanted.devices, device_bytes);
    report.set("layouts", layouts_json(layouts, *engine));
    text += layouts_text(layouts);
  } else if (engine) {
    const EnginePlan plan =
        device_bytes ? plan_engine_on(*engine, *device_bytes) : plan_engine(*engine);
    report.set("plan", plan_json(plan, *engine));
    text += plan_text(plan, *engine);
  }
  write_report("-", wanted.json ? report.dump(2) + '\n' : text);
  return kExitDone;
}

}  // namespace

void add_info(Command program) {
  Command command =
      program.add_command("info", "Describe this system and, with engine options, their plan");
  const auto wanted = std::make_shared<InfoOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  command.add("--devices", wanted->devices, "List the layouts that fit this many devices");
  command.add("--device-memory", wanted->device_memory, "Plan for devices with this much memory")
      .shown_as("GB");
  command.add_switch("--json", wanted->json, "Print JSON");
  add_engine_flags(command, *engine);

  command.set_action([command, wanted, engine] {
    const bool wants_plan =
        wanted->devices || wanted->device_memory || command.was_any_given_under(kEngineHeading);
    return info(*wanted, wants_plan ? std::optional(*engine) : std::nullopt);
  });
}

}  // namespace lockstep::cli
