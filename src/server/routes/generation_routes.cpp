#include "protocol/replies/openai_format.h"
#include "protocol/replies/responses_format.h"
#include "protocol/replies/sglang_format.h"
#include "protocol/replies/token_format.h"
#include "protocol/requests/openai_requests.h"
#include "protocol/requests/sglang_requests.h"
#include "server/generation/footprint.h"
#include "server/http/target.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

using Parse = ParsedRequest (*)(const Json& body, const protocol::Catalog& catalog,
                                const Services& services);

protocol::Catalog server_catalog(const Services& services) {
  protocol::Catalog catalog = protocol::catalog_of(services.engine);
  catalog.model_name = services.options.model_name;
  catalog.logprobs_mode = services.options.engine.logprobs_mode;
  catalog.sglang_logprobs_mode = services.options.sglang_logprobs_mode;
  catalog.limits = services.options.limits;
  return catalog;
}

template <auto kParse>
ParsedRequest parse_openai(const Json& body, const protocol::Catalog& catalog,
                           const Services& services) {
  auto [job, style] = kParse(body, catalog);
  return {std::move(job), protocol::openai_format(std::move(style), services.token_names)};
}

ParsedRequest parse_responses(const Json& body, const protocol::Catalog& catalog,
                              const Services& /*services*/) {
  auto [job, style] = protocol::parse_response_request(body, catalog);
  return {std::move(job), protocol::responses_format(std::move(style))};
}

ParsedRequest parse_sglang(const Json& body, const protocol::Catalog& catalog,
                           const Services& services) {
  auto [job, items, is_batch] = protocol::parse_generate(body, catalog);
  const auto label = std::bind_front(&VersionNames::label, &services.version_names);
  return {.job = std::move(job),
          .format = protocol::sglang_format(std::move(items), is_batch, label),
          .may_end_unsubmitted = true};
}

ParsedRequest parse_tokens(const Json& body, const protocol::Catalog& catalog,
                           const Services& services) {
  auto [job, style] = protocol::parse_token_request(body, catalog);
  return {std::move(job), protocol::token_format(std::move(style), services.token_names)};
}

// Any other text is given up soon after max_model_len, and takes little memory.
std::vector<TokenId> tokenize_prompt(const Engine& engine, const ExchangePtr& exchange,
                                     std::string_view text, bool add_special_tokens,
                                     bool will_be_truncated) {
  if (will_be_truncated) exchange->require_memory(footprint::to_tokenize(text));
  return engine.tokenize_prompt(text, add_special_tokens, will_be_truncated);
}

// As in vLLM, a chat's images count as their placeholders.
Json tokenize(Fields& fields, const Exchange& exchange, const Services& services) {
  const protocol::Catalog catalog = server_catalog(services);
  const std::string lora = catalog.adapter_of(fields.text("model"));
  const Engine& engine = services.engine;
  const std::optional<std::string> text = fields.text("prompt");
  if (text.has_value() != fields.take("messages").is_null())
    fail<InvalidArgument>("give either prompt or messages");
  const Chat chat = text ? Chat() : protocol::read_chat(fields);
  const bool add_special_tokens = fields.flag("add_special_tokens", true);
  const bool return_names = fields.flag("return_token_strs");
  fields.refuse_others();

  exchange.require_memory(text ? footprint::to_tokenize(*text)
                               : footprint::to_tokenize(engine.apply_chat_template(chat, lora)));
  const std::vector<TokenId> tokens =
      text ? engine.tokenize(*text, add_special_tokens) : engine.tokenize_chat(chat, lora);
  exchange.require_memory(footprint::to_print(tokens) * (return_names ? 2 : 1));
  Json reply = Json::Object{{"count", tokens.size()}, {"max_model_len", catalog.max_model_len}};
  reply.set("tokens", tokens);
  if (!return_names) return reply;
  Json::Array names;
  for (const TokenId token : tokens) names.emplace_back(services.token_names.name(token));
  reply.set("token_strs", std::move(names));
  return reply;
}

Json detokenize(Fields& fields, const Exchange& exchange, const Services& services) {
  server_catalog(services).adapter_of(fields.text("model"));
  const Json& given = fields.require("tokens");
  const std::vector<TokenId> tokens = under_key("tokens", [&] { return parse_token_ids(given); });
  const bool skip_special_tokens = fields.flag("skip_special_tokens");
  fields.refuse_others();
  exchange.require_memory(footprint::to_print(tokens));
  return Json::Object{{"prompt", services.engine.detokenize(tokens, skip_special_tokens)}};
}

}  // namespace

void add_generation_routes(RouteTable& routes, Services& services, GenerationQueue& queue) {
  const auto add = [&](const char* path, Parse parse) {
    const auto on_body = [&services, &queue, parse](const ExchangePtr& exchange,
                                                    const BodyPtr& body) {
      queue.add(exchange, [&services, parse, exchange, body] {
        protocol::Catalog catalog = server_catalog(services);
        catalog.require_memory = std::bind_front(&Exchange::require_memory, exchange.get());
        catalog.tokenize = std::bind_front(tokenize_prompt, std::cref(services.engine), exchange);
        return parse(parse_arguments(exchange->head().target, body->text), catalog, services);
      });
    };
    routes.add_post(path, Access::kClient, on_body);
  };
  add("/v1/completions", parse_openai<protocol::parse_completion>);
  add("/v1/chat/completions", parse_openai<protocol::parse_chat_completion>);
  add("/v1/responses", parse_responses);
  add("/generate", parse_sglang);
  add("/inference/v1/generate", parse_tokens);
  routes.add_post("/v1/chat/completions/render", Access::kClient,
                  [](const ExchangePtr& /*exchange*/, const BodyPtr& /*body*/) {
                    fail<InvalidArgument>("{}", protocol::kNoImageFeatures);
                  });

  routes.add_json("POST", "/tokenize", Access::kClient, services.workers,
                  [&](Fields& fields, const Exchange& exchange) {
                    return tokenize(fields, exchange, services);
                  });
  routes.add_json("POST", "/detokenize", Access::kClient, services.workers,
                  [&](Fields& fields, const Exchange& exchange) {
                    return detokenize(fields, exchange, services);
                  });
}

}  // namespace lockstep::server
