#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/requests/job.h"

/// The bodies of /v1/completions and /v1/chat/completions, with the fields that vLLM adds.
namespace lockstep::protocol {

/// What a request says about its reply.
struct OpenAiStyle {
  bool is_chat = false;
  std::string id;
  std::string model;
  int n = 1;
  bool logprobs = false;
  bool prompt_logprobs = false;  ///< vLLM's field, beside what `echo` gives.
  bool echo = false;
  std::vector<std::optional<std::string>> echoed_texts;  ///< Of the prompts that came as text.
  bool skip_special_tokens = true;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  bool include_usage = false;
};

struct OpenAiRequest {
  Job job;
  OpenAiStyle style;
};

/// These throw InvalidArgument or HttpError.
OpenAiRequest parse_completion(const Json& body, const Catalog& catalog);
OpenAiRequest parse_chat_completion(const Json& body, const Catalog& catalog);

class Fields;

/// Reads `messages` and the fields that go with it to the chat template.
Chat read_chat(Fields& fields);

}  // namespace lockstep::protocol
