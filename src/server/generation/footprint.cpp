#include "server/generation/footprint.h"

#include <algorithm>

namespace lockstep::server::footprint {
namespace {

constexpr int64_t kSampleBytesInEngine = 1024;
constexpr int64_t kRenderingBytesPerByte = 8;
constexpr int64_t kTokenizingBytesPerByte = 48;
constexpr int64_t kPrintingBytesPerByte = 8;
constexpr int64_t kPrintingBytesPerToken = 128;
constexpr int64_t kPrintingBytesPerLogprob = 768;

// What grows by doubling is on average two thirds full.
int64_t with_slack(size_t bytes) { return static_cast<int64_t>(bytes / 2 * 3); }

int64_t count_logprobs(std::span<const PositionLogprobs> positions) {
  int64_t count = 0;
  for (const PositionLogprobs& at : positions)
    count += 1 + std::ssize(at.top) + std::ssize(at.listed);
  return count;
}

int64_t of(std::span<const PositionLogprobs> positions) {
  return with_slack(positions.size_bytes()) +
         count_logprobs(positions) * int64_t{sizeof(TokenLogprob)};
}

int64_t count_replay_ids(const CompletionOutput& sample) {
  int64_t count = std::ssize(sample.routed_experts.ids) + std::ssize(sample.drawn_logprobs);
  for (const std::vector<TokenId>& mask : sample.sampling_mask) count += std::ssize(mask);
  return count;
}

int64_t count_text_bytes(const CompletionOutput& sample) {
  int64_t bytes = std::ssize(sample.text);
  if (!sample.message) return bytes;
  for (const ToolCall& call : sample.message->tool_calls)
    bytes += int64_t{sizeof call} + std::ssize(call.name) + std::ssize(call.arguments);
  return bytes + std::ssize(sample.message->content) + std::ssize(sample.message->reasoning);
}

}  // namespace

// A prompt's log-probabilities gather in the engine, and come all at once.
int64_t to_run(const Request& request, int max_model_len) {
  const SamplingParams& params = request.params;
  const int64_t samples = params.n * kSampleBytesInEngine;
  if (!params.prompt_logprobs) return samples;
  const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt);
  const int64_t length = tokens && request.images.empty() ? std::ssize(*tokens) : max_model_len;
  const size_t values = std::max(*params.prompt_logprobs, 0) + params.logprob_token_ids.size();
  return samples + length * with_slack(sizeof(PositionLogprobs) + values * sizeof(TokenLogprob));
}

int64_t to_submit(const Request& request, const Engine& engine) {
  const int64_t bytes = engine.decoding_bytes(request);
  const auto* chat = std::get_if<Chat>(&request.prompt);
  if (chat == nullptr) return bytes;
  const int64_t text = std::ssize(chat->messages_json) + std::ssize(chat->variables_json);
  const bool tokenizes_all = request.params.truncate_prompt_tokens.has_value();
  return std::max(bytes,
                  text * (kRenderingBytesPerByte + (tokenizes_all ? kTokenizingBytesPerByte : 0)));
}

int64_t to_tokenize(std::string_view text) { return std::ssize(text) * kTokenizingBytesPerByte; }

// While it runs, its copy of the prompt is the engine's own, and `max_num_seqs` bounds those.
int64_t in_engine(const CompletionOutput& sample, int64_t prompt_tokens) {
  const bool has_run =
      sample.finish_reason != FinishReason::kUnfinished && !sample.token_ids.empty();
  const size_t tokens = sample.token_ids.size() + (has_run ? prompt_tokens : 0);
  return with_slack(tokens * sizeof(TokenId)) + std::ssize(sample.text);
}

int64_t of(const CompletionOutput& sample) {
  const size_t versions =
      sample.token_weight_versions.size() + sample.token_adapter_versions.size();
  const size_t ids = sample.token_ids.size() + count_replay_ids(sample);
  return with_slack(ids * sizeof(TokenId) + versions * sizeof(int64_t)) + count_text_bytes(sample) +
         of(sample.logprobs);
}

int64_t of_prompt(const RequestOutput& output) {
  return std::ssize(output.prompt_token_ids) * int64_t{sizeof(TokenId)} +
         of(output.prompt_logprobs);
}

int64_t to_print(std::span<const TokenId> tokens) {
  return std::ssize(tokens) * kPrintingBytesPerToken;
}

int64_t to_print(const CompletionOutput& sample) {
  return count_text_bytes(sample) * kPrintingBytesPerByte + to_print(sample.token_ids) +
         count_replay_ids(sample) * kPrintingBytesPerToken +
         count_logprobs(sample.logprobs) * kPrintingBytesPerLogprob;
}

int64_t to_print_prompt(const RequestOutput& output) {
  return to_print(output.prompt_token_ids) +
         count_logprobs(output.prompt_logprobs) * kPrintingBytesPerLogprob;
}

}  // namespace lockstep::server::footprint
