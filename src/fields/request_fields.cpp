#include "fields/request_fields.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json/number.h"
#include "fields/json_value.h"
#include "fields/sampling_fields.h"

namespace lockstep {
namespace {

template <typename T>
void from_json(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    value = json.as_bool();
  } else if constexpr (std::is_same_v<T, int>) {
    value = to_int(json);
  } else if constexpr (std::is_same_v<T, int64_t>) {
    value = json.as_int();
  } else if constexpr (std::is_same_v<T, double>) {
    value = json.as_double();
  } else {
    value = json.as_string();
  }
}

void from_json(const Json& json, std::vector<TokenId>& value) { value = parse_token_ids(json); }

void from_json(const Json& json, std::map<TokenId, double>& value) {
  value = parse_logit_bias(json);
}

void from_json(const Json& json, StructuredOutputs& value) {
  value = parse_structured_outputs(json);
}

void from_json(const Json& json, std::vector<std::string>& value) {
  value.clear();
  if (json.is_string()) {
    value.push_back(json.as_string());
    return;
  }
  for (const Json& item : json.as_array()) value.push_back(item.as_string());
}

template <typename T>
void from_json(const Json& json, std::optional<T>& value) {
  from_json(json, value.emplace());
}

}  // namespace

bool set_sampling_field(SamplingParams& params, std::string_view name, const Json& value) {
  bool found = false;
  fields::for_each_row(fields::kSamplingFields, params, [&](const auto& row, auto& member) {
    if (row.name != name) return;
    found = true;
    if (!value.is_null()) from_json(value, member);
  });
  if (name == "seed" && !value.is_null() && params.seed == -1) params.seed.reset();
  if (name == "allowed_token_ids" && value == Json(Json::Array()))
    fail<InvalidArgument>("it is empty, and would allow no token");
  return found;
}

Json to_json(const SamplingParams& params) {
  Json::Object object;
  fields::for_each_row(fields::kSamplingFields, params, [&](const auto& row, const auto& value) {
    object.emplace_back(row.name, fields::json_value(value));
  });
  return object;
}

void check_top_logprobs(const SamplingParams& params, int limit) {
  for (const std::optional<int>& count : {params.logprobs, params.prompt_logprobs}) {
    if (!count || limit < 0 || (*count >= 0 && *count <= limit)) continue;
    fail<InvalidArgument>(
        "the request asks for {} top log-probabilities; the limit is {} (max_logprobs)", *count,
        limit);
  }
}

Json finish_reason_json(FinishReason reason) {
  return reason == FinishReason::kUnfinished ? Json() : Json(name_of(reason));
}

Json stop_reason_json(const StopReason& reason) {
  if (const auto* token = std::get_if<TokenId>(&reason)) return *token;
  if (const auto* text = std::get_if<std::string>(&reason)) return *text;
  return nullptr;
}

int to_int(const Json& value) {
  const int64_t number = value.as_int();
  if (!std::in_range<int>(number)) fail<InvalidArgument>("{} is out of range", number);
  return static_cast<int>(number);
}

std::vector<TokenId> parse_token_ids(const Json& list) {
  std::vector<TokenId> tokens;
  for (const Json& item : list.as_array()) from_json(item, tokens.emplace_back());
  return tokens;
}

std::map<TokenId, double> parse_logit_bias(const Json& object) {
  std::map<TokenId, double> biases;
  for (const auto& [token, bias] : object.as_object()) {
    biases[parse_number<TokenId>(token)] = bias == Json("-inf") ? -HUGE_VAL : bias.nearest_double();
  }
  return biases;
}

std::string template_variables(const Json& tools, const Json& kwargs) {
  Json variables = Json::Object{};
  if (!kwargs.is_null()) under_key("chat_template_kwargs", [&] { variables = kwargs.as_object(); });
  if (!tools.is_null()) under_key("tools", [&] { variables.set("tools", tools.as_array()); });
  return variables.dump();
}

}  // namespace lockstep
