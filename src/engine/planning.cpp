// What an engine would do, worked out from config.json alone.

#include <algorithm>

#include "base/error.h"
#include "base/os/log.h"
#include "engine/setup/options.h"
#include "engine/setup/platforms.h"
#include "fields/engine_options.h"
#include "lockstep/info.h"
#include "worker/peers/agreement.h"
#include "worker/resource_plan.h"
#include "worker/step/model_share.h"

namespace lockstep {
namespace {

EngineOptions with_layout(EngineOptions options, const LayoutPlan& layout) {
  options.data_parallel_size = layout.data_parallel_size;
  options.pipeline_parallel_size = layout.pipeline_parallel_size;
  options.tensor_parallel_size = layout.tensor_parallel_size;
  return options;
}

// Holds what the layouts of one model on one set of devices have in common.
class Planner {
 public:
  Planner(const EngineOptions& options, int ranks, std::optional<int64_t> device_bytes)
      : options_(engine::resolve_options(options, weights::ModelFiles::kConfig)),
        spec_(models::read_model_spec(options_.model, options_.hf_overrides)),
        adapters_(worker::read_adapter_configs(options_)),
        ranks_(ranks),
        has_own_devices_(device_bytes.has_value()) {
    if (device_bytes && *device_bytes < 1) fail<InvalidArgument>("a device needs some memory");
    open_platform(/*may_be_absent=*/device_bytes.has_value());
    if (!device_bytes) sharers_ = count_sharers();
    available_bytes_ = device_bytes.value_or(platform_->available_memory() / sharers_);
  }

  EnginePlan plan(const LayoutPlan& layout) {
    const EngineOptions options = with_layout(options_, layout);
    const bool shares = !has_own_devices_ && worker::can_share_weights(spec_, options, *platform_);
    const std::vector<int> weight_sharers(ranks_, shares ? options.data_parallel_size : 1);
    EnginePlan plan = worker::plan_memory(spec_, options, adapters_, *platform_, available_bytes_,
                                          weight_sharers);
    if (parameters_ == 0) {
      const worker::ModelShare share(spec_, options, 0, *platform_, worker::ModelShare::Memory());
      parameters_ = share.weights().parameters();
    }
    plan.parameters = parameters_;
    plan.ranks_per_device = sharers_;
    plan.kernel_set = kernel_set_;
    plan.threads = worker::threads_per_rank(options, ranks_);
    return plan;
  }

 private:
  void open_platform(bool may_be_absent) {
    const int device = options_.first_device.value_or(0);
    try {
      platform_ = engine::make_platform({.name = options_.platform,
                                         .local_rank = options_.external_launcher ? device : 0,
                                         .local_size = ranks_,
                                         .device = device});
      kernel_set_ = platform_->kernel_sets().back();
    } catch (const Error& error) {
      if (!may_be_absent || options_.platform != engine::kCudaPlatform) throw;
      log::info("the plan estimates a GPU's padding and scratch memory, since {}", error.what());
      platform_ = engine::make_gpu_stand_in();
    }
  }

  // Only the ranks that this process starts are known to see its devices.
  int count_sharers() const {
    const bool is_placed = options_.external_launcher ||
                           options_.distributed_executor_backend == ExecutorBackend::kRay;
    const int own = is_placed ? 1 : ranks_ / options_.rendezvous.value_or(Rendezvous()).processes;
    const int devices = platform_->traits().devices;
    return static_cast<int>(devices > 0 ? ceil_div(own, devices) : 1);
  }

  EngineOptions options_;
  models::ModelSpec spec_;
  worker::AdapterConfigs adapters_;
  int ranks_;
  bool has_own_devices_;
  std::unique_ptr<Platform> platform_;
  std::string kernel_set_;
  int sharers_ = 1;
  int64_t available_bytes_ = 0;
  int64_t parameters_ = 0;
};

EnginePlan plan_as_given(const EngineOptions& options, std::optional<int64_t> device_bytes) {
  engine::validate_layout(options);
  return Planner(options, options.world_size(), device_bytes)
      .plan({options.data_parallel_size, options.pipeline_parallel_size,
             options.tensor_parallel_size});
}

// The most replicas first, and then the most stages, which is the order of rising traffic.
std::vector<LayoutPlan> list_layouts(const EngineOptions& options, int devices) {
  const auto allows = [](int given, int size) { return given == 1 || given == size; };
  const int run = std::max(options.expert_tensor_parallel_size, 1);  // Less is refused later.
  std::vector<LayoutPlan> layouts;
  for (int dp = devices; dp >= 1; --dp) {
    for (int pp = devices / dp; pp >= 1; --pp) {
      const int tp = devices / dp / pp;
      if (dp * pp * tp == devices && dp * tp % run == 0 && allows(options.data_parallel_size, dp) &&
          allows(options.pipeline_parallel_size, pp) && allows(options.tensor_parallel_size, tp)) {
        layouts.push_back({dp, pp, tp});
      }
    }
  }
  if (layouts.empty())
    fail<InvalidArgument>("no layout of {} devices has the sizes that are given", devices);
  return layouts;
}

}  // namespace

EnginePlan plan_engine(const EngineOptions& options) { return plan_as_given(options, {}); }

EnginePlan plan_engine_on(const EngineOptions& options, int64_t device_bytes) {
  return plan_as_given(options, device_bytes);
}

std::vector<LayoutPlan> plan_layouts(const EngineOptions& options, int devices,
                                     std::optional<int64_t> device_bytes) {
  fields::check_range("devices", devices, {.min = 1, .max = fields::kMaxRanks});
  std::vector<LayoutPlan> layouts = list_layouts(options, devices);
  Planner planner(with_layout(options, layouts.front()), devices, device_bytes);
  std::vector<worker::Refusal> faults;  // Of the options, and not for want of memory.
  for (LayoutPlan& layout : layouts) {
    const auto refusal = worker::attempt([&] { layout.plan = planner.plan(layout); });
    if (!refusal) continue;
    layout.obstacle = refusal->cause;
    if (refusal->kind == worker::Refusal::Kind::kInvalidArgument) faults.push_back(*refusal);
  }
  if (faults.size() == layouts.size()) faults.back().raise();
  return layouts;
}

}  // namespace lockstep
