// What slime and SGLang's router ask of a worker.

#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

// The replicas share one queue, so the server counts as one rank. Requests that the server holds
// back count as waiting, since slime takes an empty load to mean that all have been answered.
Json describe_load(const Services& services) {
  const EngineStats stats = services.engine.stats();
  const int64_t samples = std::max(services.metrics.queued_samples, stats.running_samples);
  const int64_t room =
      services.engine.plan().kv_cache_tokens * std::ssize(stats.requests_per_replica);
  return Json::Object{{"dp_rank", 0},
                      {"num_reqs", samples},
                      {"num_running_reqs", stats.running_samples},
                      {"num_waiting_reqs", samples - stats.running_samples},
                      {"num_tokens", stats.kv_tokens_in_use},
                      {"num_used_tokens", stats.kv_tokens_in_use},
                      {"max_total_num_tokens", room},
                      {"token_usage", stats.kv_usage(services.engine.plan())}};
}

Json describe_version(const Services& services) {
  const int64_t version = services.engine.weight_version();
  Json reply = Json::Object{{"weight_version", services.version_names.label(version)}};
  if (reply["weight_version"].is_string()) reply.set("weight_version_number", version);
  return reply;
}

Json describe_for_router(const Services& services) {
  const EnginePlan& plan = services.engine.plan();
  Json reply = describe_version(services);
  reply.set("model_path", services.options.model_name);
  reply.set("tokenizer_path", plan.model_path);
  reply.set("architectures", Json::Array(1, plan.architecture));
  reply.set("is_generation", true);
  reply.set("has_image_understanding", plan.takes_images);
  return reply;
}

}  // namespace

void add_sglang_info_routes(RouteTable& routes, const Services& services) {
  routes.add_status("/get_weight_version", [&] { return describe_version(services); });
  for (const char* path : {"/model_info", "/get_model_info"})
    routes.add_status(path, [&] { return describe_for_router(services); });
  routes.add_status("/get_load", [&]() -> Json { return Json::Array(1, describe_load(services)); });
  routes.add_status("/v1/loads", [&]() -> Json {
    return Json::Object{{"dp_rank_count", 1}, {"loads", Json::Array(1, describe_load(services))}};
  });
}

}  // namespace lockstep::server
