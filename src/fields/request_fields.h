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

/// Calls visit(name, member, help) for each field of a SamplingParams. Flags, rows, side files
/// and bodies all come from this one list.
template <typename Params, typename Visitor>
void for_each_sampling_field(Params& p, const Visitor& visit) {
  visit("n", p.n, "Samples per prompt");
  visit("temperature", p.temperature, "0 is greedy");
  visit("top_p", p.top_p, "Keep the likeliest tokens that add up to this probability");
  visit("top_k", p.top_k, "Keep this many tokens; 0 or -1 keeps all");
  visit("min_p", p.min_p, "Drop tokens below this fraction of the best one's probability");
  visit("seed", p.seed, "");
  visit("max_tokens", p.max_tokens, "New tokens per sample; 0 only scores the prompt");
  visit("min_tokens", p.min_tokens, "Never stop before this many");
  visit("stop", p.stop, "Stop at this text; may be repeated");
  visit("stop_token_ids", p.stop_token_ids, "Stop at any of these tokens");
  visit("ignore_eos", p.ignore_eos, "Go on after an end-of-sequence token");
  visit("include_stop_str_in_output", p.include_stop_str_in_output, "Keep the stop text");
  visit("skip_special_tokens", p.skip_special_tokens, "Leave special tokens out of the text");
  visit("repetition_penalty", p.repetition_penalty, "On tokens of the prompt and the output");
  visit("presence_penalty", p.presence_penalty, "On tokens of the output");
  visit("frequency_penalty", p.frequency_penalty, "On tokens of the output, per occurrence");
  visit("logit_bias", p.logit_bias, "Add to these tokens' logits");
  visit("logprobs", p.logprobs, "Report the chosen token and this many best; -1 is all");
  visit("prompt_logprobs", p.prompt_logprobs, "The same for the prompt's tokens");
}

/// Returns false if there is no such field. Null leaves a field as it is, and as in vLLM the seed
/// -1 is no seed. Throws InvalidArgument for a value of the wrong type.
bool set_sampling_field(SamplingParams& params, std::string_view name, const Json& value);

Json to_json(const SamplingParams& params);
Json finish_reason_json(FinishReason reason);
Json stop_reason_json(const StopReason& reason);

/// These throw InvalidArgument.
int to_int(const Json& value);
std::vector<TokenId> parse_token_ids(const Json& list);
std::map<TokenId, double> parse_logit_bias(const Json& object);
/// Chat::variables_json, from the `tools` and `chat_template_kwargs` of a request.
std::string template_variables(const Json& tools, const Json& kwargs);

}  // namespace lockstep
