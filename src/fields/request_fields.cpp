#include "fields/request_fields.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json/number.h"

namespace lockstep {
namespace {

void from_json(const Json& json, bool& value) { value = json.as_bool(); }
void from_json(const Json& json, double& value) { value = json.as_double(); }
void from_json(const Json& json, int64_t& value) { value = json.as_int(); }
void from_json(const Json& json, std::vector<TokenId>& value) { value = parse_token_ids(json); }
void from_json(const Json& json, int& value) { value = to_int(json); }

void from_json(const Json& json, std::map<TokenId, double>& value) {
  value = parse_logit_bias(json);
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

template <typename T>
Json field_to_json(const T& value) {
  return value;
}

template <typename T>
Json field_to_json(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json field_to_json(const std::map<TokenId, double>& biases) {
  Json::Object object;
  for (const auto& [token, bias] : biases) {
    // As a number, an infinity would be read back as null.
    object.emplace_back(std::to_string(token), std::isinf(bias) ? Json("-inf") : Json(bias));
  }
  return object;
}

}  // namespace

bool set_sampling_field(SamplingParams& params, std::string_view name, const Json& value) {
  bool found = false;
  for_each_sampling_field(params, [&](std::string_view field, auto& member, const char* /*help*/) {
    if (field != name) return;
    found = true;
    if (!value.is_null()) from_json(value, member);
  });
  if (name == "seed" && !value.is_null() && params.seed == -1) params.seed.reset();
  return found;
}

Json to_json(const SamplingParams& params) {
  Json::Object object;
  for_each_sampling_field(params, [&](const char* field, const auto& member, const char* /*help*/) {
    object.emplace_back(field, field_to_json(member));
  });
  return object;
}

Json finish_reason_json(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop: return "stop";
    case FinishReason::kLength: return "length";
    case FinishReason::kAbort: return "abort";
    case FinishReason::kUnfinished: break;
  }
  return nullptr;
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
