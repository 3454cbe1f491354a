#include <limits>

#include "fields/enum_names.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

// Clients choose their wire format by this number, so it is that of the vLLM whose routes we serve.
constexpr std::string_view kVllmVersion = "0.32.0";

Json describe_model(const Services& services) {
  const EnginePlan& plan = services.engine.plan();
  const EngineOptions& engine = services.options.engine;
  return Json::Object{
      {"model", engine.model},
      {"served_model_name", services.options.model_name},
      {"dtype", "torch." + plan.dtype},
      {"kv_cache_dtype", plan.kv_cache_dtype},
      {"quantization", plan.quantization == "none" ? Json() : Json(plan.quantization)},
      {"max_model_len", plan.max_model_len},
      {"max_logprobs", services.options.limits.max_logprobs},
      {"logprobs_mode", name_of(engine.logprobs_mode)},
      {"return_sampling_mask", engine.logprobs_mode == LogprobsMode::kProcessed}};
}

// A null tells a trainer that the server cannot take adapters or weights.
Json describe_for_vllm(const Services& services) {
  constexpr int kNoLimit = std::numeric_limits<int>::max();
  const EngineOptions& engine = services.options.engine;
  const auto if_controlled = [&](Json::Object config) {
    return services.options.access.enable_control ? Json(std::move(config)) : Json();
  };
  const char* backend = services.engine.plan().platform == "cuda" ? "nccl" : "gloo";
  return Json::Object{
      {"model_config", describe_model(services)},
      {"parallel_config", Json::Object{{"tensor_parallel_size", engine.tensor_parallel_size},
                                       {"data_parallel_size", engine.data_parallel_size},
                                       {"pipeline_parallel_size", engine.pipeline_parallel_size}}},
      {"lora_config", if_controlled({{"max_lora_rank", kNoLimit}, {"max_loras", kNoLimit}})},
      {"weight_transfer_config", if_controlled({{"backend", backend}})}};
}

// SGLang's clients read the keys at the top, and vLLM's those under vllm_config.
Json describe_server(const Services& services, const std::string& version) {
  const EnginePlan& plan = services.engine.plan();
  const EngineOptions& engine = services.options.engine;
  return Json::Object{{"lockstep_version", version},
                      {"model_path", engine.model},
                      {"served_model_name", services.options.model_name},
                      {"device", plan.platform},
                      {"dtype", plan.dtype},
                      {"context_length", plan.max_model_len},
                      {"max_total_num_tokens", plan.kv_cache_tokens},
                      {"max_running_requests", plan.max_running_samples},
                      {"tp_size", engine.tensor_parallel_size},
                      {"dp_size", engine.data_parallel_size},
                      {"pp_size", engine.pipeline_parallel_size},
                      {"num_gpus", plan.ranks.size()},  // slime gives each a rank in its groups.
                      {"enable_memory_saver", false},   // slime's --offload-rollout needs more.
                      {"enable_return_routed_experts", engine.enable_return_routed_experts},
                      {"vllm_config", describe_for_vllm(services)}};
}

}  // namespace

void add_discovery_routes(RouteTable& routes, const Services& services) {
  const std::string version = system_info().version;
  for (const char* path : {"/server_info", "/get_server_info"})
    routes.add_status(path, [&services, version] { return describe_server(services, version); });
  routes.add_status("/version", [version]() -> Json {
    return Json::Object{{"version", fmt::format("{}+lockstep.{}", kVllmVersion, version)}};
  });
  routes.add_status("/openapi.json", [&routes, version]() -> Json {
    return Json::Object{{"openapi", "3.1.0"},
                        {"info", Json::Object{{"title", "Lockstep"}, {"version", version}}},
                        {"paths", routes.describe_paths()}};
  });
}

}  // namespace lockstep::server
