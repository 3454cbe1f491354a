// SGLang's and vLLM's routes for weights that a trainer broadcasts. They run on the control thread.

#include "base/os/log.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

constexpr const char* kSglangGroup = "weight_update_group";  // SGLang's default.
constexpr const char* kVllmGroup = "weight_transfer";

int require_integer(Fields& fields, std::string_view key) {
  fields.require(key);
  return *fields.integer(key);
}

GroupSpec read_group(Fields& fields, const char* default_name, int ranks, const Engine& engine) {
  GroupSpec spec{.name = fields.text("group_name").value_or(default_name),
                 .backend = fields.text("backend").value_or("nccl"),
                 .world_size = require_integer(fields, "world_size"),
                 .first_rank = require_integer(fields, "rank_offset"),
                 .ranks = ranks,
                 .is_on_gpu = engine.plan().platform.ends_with("cuda")};
  fields.require("master_address");
  spec.master = {*fields.text("master_address"), require_integer(fields, "master_port")};
  fields.refuse_others();
  std::string& host = spec.master.host;
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (spec.master.port < 1 || spec.master.port > UINT16_MAX)
    fail<InvalidArgument>("master_port must be from 1 to 65535");
  if (spec.first_rank < 1 || int64_t{spec.first_rank} + ranks > spec.world_size) {
    fail<InvalidArgument>(
        "the trainer is rank 0 and this server takes {} ranks, which do not fit in a world_size of "
        "{} at the rank_offset {}",
        ranks, spec.world_size, spec.first_rank);
  }
  return spec;
}

GroupSpec read_sglang_group(Fields& fields, const Engine& engine) {
  GroupSpec spec =
      read_group(fields, kSglangGroup, static_cast<int>(engine.plan().ranks.size()), engine);
  if (spec.backend != "nccl" && spec.backend != "gloo")
    fail<InvalidArgument>("backend is {}; it must be nccl or gloo", Json(spec.backend).excerpt());
  return spec;
}

// The way in which vLLM packs tensors differs between its versions, and no call names the version.
GroupSpec read_vllm_group(Fields& fields, const Engine& engine) {
  Fields info(fields.require("init_info"));
  fields.refuse_others();
  if (info.take("backend") != "torch") {
    fail<InvalidArgument>(
        "vLLM's own NCCL engine cannot send to this server; call "
        "lockstep.integrations.trl.enable() in the trainer, before it is constructed");
  }
  GroupSpec spec = read_group(info, kVllmGroup, /*ranks=*/1, engine);
  if (spec.world_size != 2) fail<InvalidArgument>("with the backend torch, world_size must be 2");
  return spec;
}

template <auto kRead>
void join_group(Services& services, Fields& fields, const Exchange& exchange) {
  GroupSpec spec;
  try {
    spec = kRead(fields, services.engine);
  } catch (const InvalidArgument& error) {
    // The trainer is waiting in the rendezvous, and may never read the reply.
    log::warning("a trainer's group was refused: {}", error.what());
    throw;
  }
  services.broadcasts.join(spec, give_up_with(exchange));
}

void destroy_group(Services& services, Fields& fields, const Exchange& /*exchange*/) {
  const std::string group = fields.text("group_name").value_or(kSglangGroup);
  fields.refuse_others();
  services.broadcasts.leave(group);
}

BroadcastPart read_sglang_part(Fields& fields, const std::string& group) {
  const std::string format = fields.text("load_format").value_or("");
  if (!format.empty() && format != "flattened_bucket")
    fail<InvalidArgument>("load_format may only be flattened_bucket");
  const bool aborts = fields.flag("abort_all_requests");
  fields.skip({"flush_cache", "torch_empty_cache"});  // Each update does both.
  return {.group = group,
          .bucket = Bucket(fields.require("names"), fields.require("dtypes"),
                           fields.require("shapes"), !format.empty()),
          .version = read_version_name(fields, "weight_version"),
          .running = aborts ? RunningRequests::kAbort : RunningRequests::kFinish};
}

BroadcastPart read_vllm_part(Fields& fields, const std::string& group) {
  Fields info(fields.require("update_info"));
  Bucket bucket(info.require("names"), info.require("dtype_names"), info.require("shapes"),
                /*as_one_broadcast=*/false);
  info.allow_neutral(Json::parse(R"({"packed": [false], "is_checkpoint_format": [true]})"));
  info.refuse_others();
  return {.group = group, .bucket = std::move(bucket), .is_framed = true};
}

template <auto kRead, const char* const& kDefaultGroup>
void receive_part(Services& services, Fields& fields, const Exchange& /*exchange*/) {
  const std::string group = fields.text("group_name").value_or(kDefaultGroup);
  std::optional<BroadcastPart> part;
  try {
    part = kRead(fields, group);
    fields.refuse_others();
  } catch (const InvalidArgument& error) {
    // Nothing else would get the trainer out of a broadcast that we cannot take.
    services.broadcasts.lose(group, fmt::format("a bucket was malformed: {}", error.what()));
    throw;
  }
  services.broadcasts.receive(*part);
}

void start_update(Services& services, Fields& fields, const Exchange& /*exchange*/) {
  const std::string group = fields.text("group_name").value_or(kVllmGroup);
  fields.allow_neutral(Json::parse(R"({"is_checkpoint_format": [true]})"));
  fields.refuse_others();
  services.broadcasts.start(group);
}

void finish_update(Services& services, Fields& fields, const Exchange& /*exchange*/) {
  const std::string group = fields.text("group_name").value_or(kVllmGroup);
  std::optional<bool> is_complete;
  if (!fields.take("complete").is_null()) is_complete = fields.flag("complete");
  fields.refuse_others();
  services.broadcasts.finish(group, is_complete);
}

using BroadcastCall = void (*)(Services&, Fields&, const Exchange&);

constexpr std::pair<const char*, BroadcastCall> kBroadcastCalls[] = {
    {"/init_weights_update_group", join_group<read_sglang_group>},
    {"/update_weights_from_distributed", receive_part<read_sglang_part, kSglangGroup>},
    {"/destroy_weights_update_group", destroy_group},
    {"/init_weight_transfer_engine", join_group<read_vllm_group>},
    {"/start_weight_update", start_update},
    {"/update_weights", receive_part<read_vllm_part, kVllmGroup>},
    {"/finish_weight_update", finish_update}};

}  // namespace

void add_broadcast_routes(RouteTable& routes, Services& services) {
  for (const auto& entry : kBroadcastCalls) {
    routes.add_json("POST", entry.first, Access::kControl, services.turns.broadcasts(),
                    [&services, call = entry.second](Fields& fields, const Exchange& exchange) {
                      call(services, fields, exchange);
                      return describe_success(services);
                    });
  }
}

}  // namespace lockstep::server
