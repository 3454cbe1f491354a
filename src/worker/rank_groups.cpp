#include "worker/rank_groups.h"

#include "worker/agreement.h"

namespace lockstep::worker {

RankGroups::RankGroups(comm::World& world, comm::Group& everyone, const EngineOptions& options,
                       bool has_experts, Platform& platform, int local_rank)
    : has_host_backend_(options.backend == "auto" || options.backend == "shm" ||
                        options.backend == "gloo") {
  const comm::Mesh mesh(options.data_parallel_size, options.tensor_parallel_size,
                        options.expert_tensor_parallel_size);
  const auto create_backend = [&platform](const BackendRequest& request) {
    return platform.create_backend(request);
  };
  const auto make = [&](std::optional<comm::Coordinator>& group, const std::string& name,
                        const comm::RankLists& ranks) {
    const comm::CoordinatorOptions chosen{
        .name = name,
        .local_rank = local_rank,
        .device = {.backend = options.backend, .create_backend = create_backend},
        .use_device_communicator = &group != &eplb_,
        .use_message_queue = &group == &tp_};
    run_together(everyone, [&] { group.emplace(world, ranks, chosen); });
    if (chosen.use_device_communicator) with_devices_.push_back(&*group);
  };
  make(tp_, "tp", mesh.tp_groups());
  if (!has_experts) return;
  make(mc2_, "mc2", {everyone.ranks()});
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

void RankGroups::check_device_calls() {
  if (has_host_backend_) return;  // Those check every call themselves.
  for (comm::Coordinator* group : with_devices_) {
    if (group->size() > 1) group->check_device_calls();
  }
}

}  // namespace lockstep::worker
