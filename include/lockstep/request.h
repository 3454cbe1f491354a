#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/image.h"
#include "lockstep/logits_processor.h"
#include "lockstep/options.h"

namespace lockstep {

using RequestId = uint64_t;

/// What a sample's text must be. Set one of the first four. See docs/guides/structured-output.md.
struct StructuredOutputs {
  std::string json;  ///< A JSON schema, as text.
  std::string regex;
  std::vector<std::string> choice;
  std::string grammar;  ///< In Lark's notation or in GBNF.
  /// For `json`: a regular expression for what may stand between two of its tokens.
  std::optional<std::string> whitespace_pattern;
  /// The text is free until it holds this, such as "</think>", and cannot stop before that.
  std::string begins_after;
  /// With this one token, such as "<think>", `begins_after` holds only for a sample that starts
  /// with it. Any other sample is constrained from its start.
  std::string if_opened_by;

  bool is_set() const {
    return !json.empty() || !regex.empty() || !choice.empty() || !grammar.empty();
  }
  bool operator==(const StructuredOutputs&) const = default;
};

/// Applied in this order: logit_bias and the masks, penalties, the logits processor,
/// temperature, min_p, top_k, top_p. See docs/reference/sampling.md.
struct LOCKSTEP_API SamplingParams {
  static constexpr int kMaxSamples = 16384;

  int n = 1;                    ///< Sample i of seed s equals the n = 1 request with seed s + i.
  double temperature = 1;       ///< 0 is greedy.
  double top_p = 1;             ///< In (0, 1].
  int top_k = 0;                ///< 0 or -1 is off.
  double min_p = 0;             ///< In [0, 1].
  std::optional<int64_t> seed;  ///< By default derived from the engine's seed.
  int max_tokens = 16;          ///< 0 only scores the prompt.
  int min_tokens = 0;
  /// Keeps only the prompt's last k tokens. With -1, as many as leave room for `max_tokens`.
  std::optional<int> truncate_prompt_tokens;
  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  double repetition_penalty = 1;  ///< On tokens of the prompt and the output.
  double presence_penalty = 0;    ///< On tokens of the output.
  double frequency_penalty = 0;
  std::map<TokenId, double> logit_bias;
  StructuredOutputs structured_outputs;
  std::vector<std::string> bad_words;
  std::vector<TokenId> allowed_token_ids;  ///< Empty allows all.
  std::optional<int> logprobs;             ///< The k best besides the chosen token; -1 is all.
  std::optional<int> prompt_logprobs;
  int prompt_logprobs_start = 0;           ///< Only the prompt's tokens after this one are scored.
  std::vector<TokenId> logprob_token_ids;  ///< Reported wherever log-probabilities are.
  std::optional<LogprobsMode> logprobs_mode;  ///< By default the engine's.
  bool return_routed_experts = false;  ///< It needs the engine's enable_return_routed_experts.
  bool return_sampling_mask = false;   ///< With `logprobs`, it needs LogprobsMode::kProcessed.
  bool return_drawn_logprobs = false;  ///< See CompletionOutput::drawn_logprobs.

  /// Throws InvalidArgument for a value that is wrong for every model.
  void validate() const;
};

struct ChatMessage {
  std::string role;
  std::string content;
};

enum class ToolChoice : uint8_t {
  kAuto,      ///< Calls are parsed from the output, if the chat has tools.
  kNone,      ///< The template gets the tools, but the output stays text.
  kRequired,  ///< The output is constrained to calls that fit their tools' schemas.
};

/// The input of the model's chat template. It is JSON, since templates read any field they like.
struct LOCKSTEP_API Chat {
  std::string messages_json;   ///< [{"role": "user", "content": "Hi"}, ...]
  std::string variables_json;  ///< Empty, or an object such as {"tools": [...]}.
  bool add_generation_prompt = true;
  std::string chat_template;  ///< In place of the engine's, as in EngineOptions.
  /// The prompt ends within this field of the final message, such as "content", so that the model
  /// goes on with it. `add_generation_prompt` must then be false.
  std::string continued_field;
  /// The prompt and the output of the last assistant's message. They stand for the chat up to that
  /// message's end, and the template supplies only the rest.
  std::vector<TokenId> required_prefix_token_ids;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string required_tool;        ///< With kRequired: one call, of the tool of this name.
  bool parallel_tool_calls = true;  ///< If not, a sample ends with its first call.

  static Chat of(const std::vector<ChatMessage>& messages);
};

using Prompt = std::variant<std::string, std::vector<TokenId>, Chat>;

struct Request {
  Prompt prompt;
  SamplingParams params;
  /// Deliver each step's new tokens and text, not one output at the end.
  bool stream = false;
  /// Without `params.seed`, the seed is derived from the engine's and this number, such as a row's
  /// index. By default it is a counter.
  std::optional<uint64_t> seed_index;
  /// A request with a processor runs on the replica of this process.
  std::shared_ptr<const LogitsProcessor> logits_processor;
  std::shared_ptr<void> processor_argument;
  /// The name of a loaded adapter. Empty for the base model.
  std::string lora;
  /// One for each placeholder in the prompt, in that order.
  std::vector<Image> images;
  /// For a stranger's request: no image, in a chat or not, may name a file or a URL.
  bool inline_images_only = false;
  /// Requests share cached prefixes only if this is equal.
  std::string cache_salt;
  /// For a caller that chose `lora` by its AdapterInfo::source: the request fails if another thread
  /// has loaded that name from elsewhere first.
  std::string lora_source;
  /// A lower number starts sooner and is preempted later. It never changes the output.
  int64_t priority = 0;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

/// The log-probabilities at one position.
struct PositionLogprobs {
  float logprob = 0;                 ///< Of the token that stands there.
  int32_t rank = 0;                  ///< 1 + the number of likelier tokens.
  std::vector<TokenLogprob> top;     ///< Best first, ties by id; never a token of probability 0.
  std::vector<TokenLogprob> listed;  ///< Of `logprob_token_ids`, in that order.

  bool operator==(const PositionLogprobs&) const = default;
};

/// kToolCalls takes the place of kStop in a sample that has called a tool.
enum class FinishReason : uint8_t { kUnfinished, kStop, kLength, kAbort, kToolCalls };

/// The stop id or stop string that ended a sample. Empty for end-of-sequence and other reasons.
using StopReason = std::variant<std::monostate, TokenId, std::string>;

/// The experts that some tokens chose, best first.
struct RoutedExperts {
  int layers = 0;  ///< All of the model's. Those without experts have zeros.
  int top_k = 0;
  std::vector<int32_t> ids;  ///< [tokens, layers, top_k]

  void append(const RoutedExperts& more) {
    if (more.layers == 0) return;
    layers = more.layers;
    top_k = more.top_k;
    ids.insert(ids.end(), more.ids.begin(), more.ids.end());
  }

  bool operator==(const RoutedExperts&) const = default;
};

struct ToolCall {
  std::string id;  ///< A function of the prompt and of the sample's calls so far.
  std::string name;
  std::string arguments;  ///< A JSON object.

  bool operator==(const ToolCall&) const = default;
};

/// A sample's text, taken apart. It lacks only the markers and the white space next to them.
struct AssistantMessage {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> tool_calls;  ///< In a stream, each comes whole.
  int reasoning_tokens = 0;          ///< With its markers.

  void append(const AssistantMessage& more) {
    reasoning += more.reasoning;
    reasoning_tokens += more.reasoning_tokens;
    content += more.content;
    tool_calls.insert(tool_calls.end(), more.tool_calls.begin(), more.tool_calls.end());
  }

  bool operator==(const AssistantMessage&) const = default;
};

/// One sample, or in a stream what is new of it.
struct CompletionOutput {
  int index = 0;
  std::string text;  ///< Always valid UTF-8.
  std::vector<TokenId> token_ids;
  std::vector<PositionLogprobs> logprobs;  ///< One per token, if asked for.
  FinishReason finish_reason = FinishReason::kUnfinished;
  StopReason stop_reason;
  std::optional<int64_t> seed;  ///< Empty when greedy.
  int64_t weight_version = 0;   ///< Of the last token, or the current one if there is none.
  std::vector<int64_t> token_weight_versions;  ///< They differ only after RunningRequests::kKeep.
  /// The same two for the request's adapter. Without one they are 0 and empty.
  int64_t adapter_version = 0;
  std::vector<int64_t> token_adapter_versions;
  /// If asked for: of every token of the prompt and the output but the last, which was never run.
  RoutedExperts routed_experts;
  /// If asked for: for each token, the ids that could have been drawn, in ascending order.
  std::vector<std::vector<TokenId>> sampling_mask;
  /// If asked for: each token's log-probability as LogprobsMode::kProcessed has it, in any mode.
  std::vector<float> drawn_logprobs;
  /// For a chat in which the model may call tools or reason.
  std::optional<AssistantMessage> message;

  bool operator==(const CompletionOutput&) const = default;
};

enum class RequestStatus : uint8_t {
  kRunning,       ///< A piece of a stream; more will follow.
  kFinished,      ///< Every sample has a finish reason.
  kFailed,        ///< This request alone failed.
  kEngineFailed,  ///< So have all others.
};

struct LOCKSTEP_API RequestOutput {
  RequestId id = 0;
  RequestStatus status = RequestStatus::kRunning;
  std::string error;                              ///< The cause of a failure.
  std::vector<TokenId> prompt_token_ids;          ///< In a stream, this and the next two come once.
  std::vector<PositionLogprobs> prompt_logprobs;  ///< From the token after `prompt_logprobs_start`.
  int num_cached_tokens = 0;                      ///< Prompt tokens found in the prefix cache.
  std::vector<CompletionOutput> outputs;          ///< By index.

  /// Adds the next piece of a stream. All pieces add up to the unstreamed output.
  void append(RequestOutput piece);
};

}  // namespace lockstep
