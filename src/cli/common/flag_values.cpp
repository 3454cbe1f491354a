#include "cli/common/flag_values.h"

#include <algorithm>
#include <sstream>

#include "fields/request_fields.h"
#include "fields/structured_outputs.h"

namespace lockstep::cli {

void parse_into(const std::string& text, std::vector<TokenId>& tokens) {
  const Json list = Json::parse(text.starts_with('[') ? text : "[" + text + "]");
  std::ranges::copy(parse_token_ids(list), std::back_inserter(tokens));
}

void parse_into(const std::string& text, std::map<TokenId, double>& biases) {
  if (text.starts_with('{')) {
    for (const auto& [token, bias] : parse_logit_bias(Json::parse(text))) biases[token] = bias;
    return;
  }
  std::istringstream pairs(text.empty() ? "," : text);  // An empty text is one empty pair.
  for (std::string pair; std::getline(pairs, pair, ',');) {
    const size_t colon = pair.find_first_of(":=");
    if (colon == std::string::npos) fail<InvalidArgument>("expected ID:BIAS, not \"{}\"", pair);
    const auto token = parse_number<TokenId>(pair.substr(0, colon));
    biases[token] = parse_number<double>(pair.substr(colon + 1));
  }
}

void parse_into(const std::string& text, StructuredOutputs& wanted) {
  wanted = parse_structured_outputs(Json::parse(text));
}

void parse_into(const std::string& text, std::map<std::string, std::string>& paths) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos || equals + 1 == text.size()) {
    fail<InvalidArgument>("expected NAME=PATH, not \"{}\"; put -- before a prompt", text);
  }
  if (!paths.emplace(text.substr(0, equals), text.substr(equals + 1)).second) {
    fail<InvalidArgument>("the name {} is given twice", text.substr(0, equals));
  }
}

}  // namespace lockstep::cli
