#include "protocol/requests/openai_requests.h"

#include <algorithm>

#include "protocol/requests/chat_fields.h"

namespace lockstep::protocol {
namespace {

// No spaces are ever put between special tokens, which is what vLLM's default does with any
// tokenizer.json, and what turning it off asks for.
constexpr std::string_view kNeutralInBoth = R"({
  "use_beam_search": [false], "length_penalty": [1, 1.0],
  "early_stopping": [false], "no_stop_trim": [false], "return_hidden_states": [false],
  "spaces_between_special_tokens": [true, false]})";
constexpr std::string_view kNeutralInCompletions = R"({"suffix": [""]})";
constexpr std::string_view kNeutralInChat = R"({
  "echo": [false], "store": [false], "modalities": [["text"]], "verbosity": ["medium"],
  "functions": [[]], "function_call": ["none"], "include_reasoning": [true],
  "separate_reasoning": [true], "stream_reasoning": [true]})";
constexpr std::string_view kNeutralInTemplates = R"({"add_special_tokens": [false]})";
constexpr std::string_view kNeutralInStreams =
    R"({"continuous_usage_stats": [false], "include_obfuscation": [false]})";

bool read_include_usage(const Json& stream_options) {
  Fields fields(stream_options);
  const bool include_usage = fields.flag("include_usage");
  fields.allow_neutral(Json::parse(kNeutralInStreams));
  fields.refuse_others();
  return include_usage;
}

// All but `logprobs`, which the two routes spell differently.
void read_sampling(Fields& fields, SamplingParams& params) {
  fields.sampling(params, {"logprobs"});
  if (fields.integer("best_of").value_or(params.n) != params.n) {
    fail<InvalidArgument>("best_of is not supported; it may only equal n");
  }
}

// Fills in what both routes have.
void read_common(Fields& fields, const Catalog& catalog, OpenAiRequest& parsed, Request& request) {
  read_sampling(fields, request.params);
  request.lora = catalog.adapter_of(fields.text("model"));
  request.cache_salt = fields.text("cache_salt").value_or("");
  request.priority = fields.long_integer("priority").value_or(0);
  parsed.job.stream = fields.flag("stream");

  OpenAiStyle& style = parsed.style;
  const std::string fresh_id = (style.is_chat ? "chatcmpl-" : "cmpl-") + random_id();
  const Json& id = fields.take_either("request_id", "rid");
  style.id = id.is_null() ? fresh_id : under_key("request_id", [&] { return id.as_string(); });
  style.model = request.lora.empty() ? catalog.model_name : request.lora;
  style.n = request.params.n;
  style.prompt_logprobs = request.params.prompt_logprobs.has_value();
  style.skip_special_tokens = request.params.skip_special_tokens;
  style.return_token_ids = fields.flag("return_token_ids");
  style.tokens_as_ids = fields.flag("return_tokens_as_token_ids");
  style.include_usage = under_key(
      "stream_options", [&] { return read_include_usage(fields.take("stream_options")); });

  // The engine finds a conversation's replica by its tokens, and needs no session_id for that.
  fields.skip({"user", "metadata", "safety_identifier", "prompt_cache_key", "session_id"});
  fields.allow_neutral(Json::parse(kNeutralInBoth));
}

// A prompt's values are always raw, and one list must not hold two kinds.
void score_echoed_prompt(SamplingParams& params) {
  if (params.prompt_logprobs && params.prompt_logprobs != params.logprobs) {
    fail<InvalidArgument>("with echo, prompt_logprobs must equal logprobs");
  }
  params.prompt_logprobs = params.logprobs;
  params.logprobs_mode = LogprobsMode::kRaw;
}

// lm-eval drops an echo's last token as the generated one, and would get a wrong score.
void check_room_after_echo(const Request& request, const Catalog& catalog) {
  int64_t length = std::ssize(std::get<std::vector<TokenId>>(request.prompt));
  if (const std::optional<int> kept = request.params.truncate_prompt_tokens)
    length = std::min<int64_t>(length, *kept);  // -1 always leaves room.
  if (length != catalog.max_model_len || request.params.max_tokens == 0) return;
  fail<InvalidArgument>("the prompt fills max_model_len ({}), so with echo max_tokens must be 0",
                        length);
}

// The engine refuses a request that could outgrow the KV cache.
SamplingParams default_chat_params(const Catalog& catalog) {
  const bool fits = catalog.kv_cache_tokens >= catalog.max_model_len;
  const int room = fits ? catalog.max_model_len : static_cast<int>(catalog.kv_cache_tokens / 2);
  SamplingParams params = catalog.default_params(/*is_chat=*/true, {.max_tokens = room});
  params.max_tokens = std::min(params.max_tokens, room);
  return params;
}

// OpenAI's reasoning_effort is a variable of the templates that know it.
Json read_template_kwargs(Fields& fields) {
  const Json& given = fields.take("chat_template_kwargs");
  const std::optional<std::string> effort = fields.text("reasoning_effort");
  if (!effort || !(given.is_null() || given.is_object())) return given;
  Json kwargs = given.is_null() ? Json(Json::Object{}) : given;
  if (const Json& other = kwargs["reasoning_effort"]; !other.is_null() && other != Json(*effort))
    fail<InvalidArgument>("reasoning_effort differs from the one in chat_template_kwargs");
  kwargs.set("reasoning_effort", *effort);
  return kwargs;
}

std::optional<int> read_chat_logprobs(Fields& fields) {
  const int top = fields.integer("top_logprobs").value_or(0);
  if (fields.flag("logprobs")) return top;
  if (top != 0) fail<InvalidArgument>("top_logprobs needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

OpenAiRequest parse_completion(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  OpenAiRequest parsed;
  OpenAiStyle& style = parsed.style;
  Request request{.params = catalog.default_params(/*is_chat=*/false, {})};
  read_common(fields, catalog, parsed, request);
  request.params.logprobs = fields.integer("logprobs");
  style.logprobs = request.params.logprobs.has_value();
  style.echo = fields.flag("echo");
  if (style.echo && style.logprobs) score_echoed_prompt(request.params);
  const bool add_special_tokens = fields.flag("add_special_tokens", true);
  const Json& given = fields.require("prompt");
  fields.allow_neutral(Json::parse(kNeutralInCompletions));
  fields.refuse_others();

  const Prompts prompts = under_key("prompt", [&] { return Prompts(given); });
  for (const Json* prompt : prompts.items) {
    request.prompt = under_key(
        "prompt", [&] { return tokens_of(*prompt, request.params, catalog, add_special_tokens); });
    if (style.echo) check_room_after_echo(request, catalog);
    parsed.job.add({style.id, request}, catalog);
    auto& echoed = style.echoed_texts.emplace_back();
    const bool is_whole = !request.params.truncate_prompt_tokens;
    if (style.echo && is_whole && prompt->is_string()) echoed = prompt->as_string();
  }
  return parsed;
}

OpenAiRequest parse_chat_completion(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  OpenAiRequest parsed{.style = {.is_chat = true}};
  Request request{.params = default_chat_params(catalog)};
  read_common(fields, catalog, parsed, request);
  const Json& max_tokens = fields.take_either("max_completion_tokens", "max_tokens");
  if (!max_tokens.is_null()) {
    request.params.max_tokens =
        under_key("max_completion_tokens", [&] { return to_int(max_tokens); });
  }
  request.params.logprobs = read_chat_logprobs(fields);
  parsed.style.logprobs = request.params.logprobs.has_value();
  request.prompt = read_chat(fields);
  // These ask for speed or a price, and not for another reply.
  fields.skip({"prediction", "prompt_cache_options", "prompt_cache_retention", "service_tier"});
  fields.allow_neutral(Json::parse(kNeutralInChat));
  fields.refuse_others();
  parsed.job.add({parsed.style.id, std::move(request)}, catalog);
  return parsed;
}

Chat read_chat(Fields& fields) {
  fields.allow_neutral(Json::parse(kNeutralInTemplates));
  Chat chat{fields.require("messages").dump(),
            template_variables(fields.take("tools"), read_template_kwargs(fields))};
  read_turn_fields(fields, chat);
  return chat;
}

}  // namespace lockstep::protocol
