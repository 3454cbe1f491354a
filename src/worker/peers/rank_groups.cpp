#include "worker/peers/rank_groups.h"

#include <algorithm>

#include "layers/context.h"
#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

comm::GroupOptions device_options_of(const EngineOptions& options, Platform& platform) {
  const auto hook = [&platform](const BackendRequest& request) {
    return platform.create_backend(request);
  };
  return {.backend = options.backend == "auto" ? platform.traits().backend : options.backend,
          .create_backend = hook};
}

}  // namespace

RankGroups::RankGroups(comm::World& world, comm::Group& everyone, const EngineOptions& options,
                       bool has_experts, Platform& platform, int local_rank)
    : runs_ahead_(platform.traits().runs_ahead), device_(device_options_of(options, platform)) {
  const comm::Mesh mesh = layers::mesh_of(options);
  const auto make = [&](std::optional<comm::Coordinator>& group, const std::string& name,
                        const comm::RankLists& ranks) {
    const comm::CoordinatorOptions chosen{
        .name = name,
        .local_rank = local_rank,
        .device = device_,
        .use_device_communicator = &group != &eplb_ && &group != &replica_,
        .use_message_queue = &group == &tp_};
    run_together(everyone, [&] { group.emplace(world, ranks, chosen); });
    if (chosen.use_device_communicator) with_devices_.push_back(&*group);
  };
  make(tp_, "tp", mesh.tp_groups());
  if (options.pipeline_parallel_size > 1) {
    make(pp_, "pp", mesh.pp_groups());
    make(replica_, "replica", mesh.replica_groups());
  }
  if (!has_experts) return;
  make(mc2_, "mc2", mesh.mc2_groups());
  make(etp_, "etp", mesh.etp_groups());
  if (options.enable_eplb) make(eplb_, "eplb", mesh.ep_groups());
}

CompileOptions RankGroups::compile_options() {
  const auto backend = [](std::optional<comm::Coordinator>& group) {
    return group ? &group->device_group().backend() : nullptr;
  };
  return {.group = backend(tp_), .expert_group = backend(mc2_), .expert_run = backend(etp_)};
}

void RankGroups::suspend() {
  for (comm::Coordinator* group : with_devices_) group->suspend();
}

void RankGroups::resume() {
  for (comm::Coordinator* group : with_devices_) group->resume();
}

int64_t RankGroups::most_rows(int64_t rows) {
  if (!runs_ahead_ || !mc2_ || mc2_->size() == tp_->size()) return 0;
  return std::ranges::max(all_gather_value(mc2_->host_group(), rows));
}

bool RankGroups::has_host_backend() const {
  return device_.backend == "auto" || device_.backend == "shm" || device_.backend == "gloo";
}

void RankGroups::check_step() {
  for (comm::Coordinator* group : with_devices_) {
    if (pp_ && group == &*pp_) {  // Its members are at different steps, and cannot meet.
      if (!runs_ahead_) group->device_group().backend().synchronize();
    } else if (runs_ahead_) {
      check_queued(*group);
    } else if (group->size() > 1 && !has_host_backend()) {  // Those check every call themselves.
      group->device_group().backend().synchronize();
      group->check_device_calls();
    }
  }
}

void RankGroups::check_queued(comm::Coordinator& group) {
  if (!runs_ahead_ || group.size() == 1) return;
  // A backend for host memory is called only as the queue runs, so there are no calls to compare.
  if (group.device_group().backend().device().is_host()) return group.host_group().barrier();
  group.check_device_calls();
}

void RankGroups::throw_if_failed() {
  for (comm::Coordinator* group : with_devices_) {
    if (group->size() > 1) group->device_group().backend().synchronize();
  }
}

}  // namespace lockstep::worker
