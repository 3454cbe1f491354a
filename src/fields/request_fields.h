#pragma once

#include <string_view>

#include "base/error.h"
#include "base/json/json.h"
#include "lockstep/request.h"

/// Requests as JSON, as batch files and HTTP bodies have them.
namespace lockstep {

/// Runs `body`, and puts the key before the text of what it throws.
template <typename Body>
auto under_key(std::string_view key, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("{}: {}", key, error.what());
  }
}

/// Returns false if there is no such field. Null leaves a field as it is, and as in vLLM the seed
/// -1 is no seed. Throws InvalidArgument for a value of the wrong type.
bool set_sampling_field(SamplingParams& params, std::string_view name, const Json& value);

Json to_json(const SamplingParams& params);
/// Throws InvalidArgument if they ask for more best tokens than `limit`, unless that is -1.
void check_top_logprobs(const SamplingParams& params, int limit);
Json finish_reason_json(FinishReason reason);
Json stop_reason_json(const StopReason& reason);

/// These throw InvalidArgument.
int to_int(const Json& value);
std::vector<TokenId> parse_token_ids(const Json& list);
std::map<TokenId, double> parse_logit_bias(const Json& object);
/// Chat::variables_json, from the `tools` and `chat_template_kwargs` of a request.
std::string template_variables(const Json& tools, const Json& kwargs);

}  // namespace lockstep
