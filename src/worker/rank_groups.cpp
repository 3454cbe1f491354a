#include "worker/rank_groups.h"

namespace lockstep::worker {

RankGroups::RankGroups(comm::World& world, const EngineOptions& options, bool has_experts,
                       Platform& platform, int local_rank)
    : has_host_backend_(options.backend == "auto" || options.backend == "shm" ||
                        options.backend == "gloo") {
  const comm::Mesh mesh(options.data_parallel_size, options.tensor_parallel_size,
                        options.expert_tensor_parallel_size);
  const auto named = [&](const std::string& name) {
    const auto create_backend = [&platform](const BackendRequest& request) {
      return platform.create_backend(request);
    };
    return comm::CoordinatorOptions{
        .name = name,
        .local_rank = local_rank,
        .device = {.backend = options.backend, .create_backend = create_backend},
        .use_device_communicator = name != "eplb",
        .use_message_queue = name == "tp"};
  };
  with_devices_.push_back(&tp_.emplace(world, mesh.tp_groups(), named("tp")));
  if (!has_experts) return;
  const comm::RankLists all = comm::Mesh(1, mesh.size()).tp_groups();
  with_devices_.push_back(&mc2_.emplace(world, all, named("mc2")));
  with_devices_.push_back(&etp_.emplace(world, mesh.etp_groups(), named("etp")));
  if (options.enable_eplb) eplb_.emplace(world, mesh.ep_groups(), named("eplb"));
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
