#include <ctime>

#include "server/http/target.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

Json::Array model_cards(const Services& services, int64_t created) {
  const std::string& base = services.options.model_name;
  const auto card = [&](const std::string& name, Json parent) -> Json {
    return Json::Object{{"id", name},
                        {"object", "model"},
                        {"created", created},
                        {"owned_by", "lockstep"},
                        {"parent", std::move(parent)},
                        {"max_model_len", services.engine.plan().max_model_len}};
  };
  Json::Array models;
  models.push_back(card(base, nullptr));
  for (const AdapterInfo& adapter : services.engine.adapters()) {
    models.push_back(card(adapter.name, base));
  }
  return models;
}

void add_model_routes(RouteTable& routes, const Services& services) {
  const int64_t created = std::time(nullptr);
  routes.add_status("/v1/models", [&services, created]() -> Json {
    return Json::Object{{"object", "list"}, {"data", model_cards(services, created)}};
  });
  constexpr std::string_view kPrefix = "/v1/models/";
  const auto describe_one = [&services, created, kPrefix](const ExchangePtr& exchange) {
    const Json name = percent_decode(path_of(exchange->head().target).substr(kPrefix.size()));
    for (const Json& card : model_cards(services, created)) {
      if (card["id"] == name) return exchange->reply({.body = card.dump()});
    }
    protocol::fail_unknown_model(name.as_string());
  };
  routes.add("GET", std::string(kPrefix), Access::kClient, describe_one);
}

Json describe_tokenizer(const Engine& engine) {
  const TokenizerInfo info = engine.tokenizer_info();
  Json reply = Json::Object{{"eos_token", nullptr}, {"bos_token", nullptr}, {"pad_token", nullptr}};
  for (const auto& [name, text] : info.special_tokens) reply.set(name, text);
  reply.set("chat_template", info.chat_template.empty() ? Json() : Json(info.chat_template));
  return reply;
}

}  // namespace

const char* state_of(const Engine& engine) try {
  engine.check_serving();
  return "ok";
} catch (const NotServing&) {
  if (engine.is_sleeping()) return "asleep";
  return engine.is_paused() ? "paused" : "missing_weights";
}

void add_info_routes(RouteTable& routes, Services& services) {
  const Engine& engine = services.engine;
  // 200 in every state that a trainer can bring about, or a supervisor would restart the server.
  for (const char* path : {"/health", "/health_generate"}) {
    routes.add("GET", path, Access::kAnyone, [&](const ExchangePtr& exchange) {
      exchange->reply({.body = Json(Json::Object{{"status", state_of(engine)}}).dump()});
    });
  }
  routes.add("GET", "/metrics", Access::kClient, [&](const ExchangePtr& exchange) {
    exchange->reply({.body = services.metrics.print(engine, services.budget, services.turns),
                     .content_type = "text/plain; version=0.0.4; charset=utf-8"});
  });
  add_model_routes(routes, services);
  routes.add_status("/tokenizer_info", [&] { return describe_tokenizer(engine); });

  const auto add_value = [&](const char* path, const char* key, const std::function<Json()>& get) {
    routes.add_status(path, [key, get] { return Json(Json::Object{{key, get()}}); });
  };
  add_value("/get_world_size", "world_size", [&] { return engine.plan().ranks.size(); });
  add_value("/get_model_commit", "model_commit", [&] {
    const std::string commit = engine.model_commit();
    return commit.empty() ? Json() : Json(commit);
  });
  add_value("/is_sleeping", "is_sleeping", [&] { return engine.is_sleeping(); });
  add_value("/is_paused", "is_paused", [&] { return engine.is_paused(); });
}

}  // namespace lockstep::server
