#include "lockstep/request.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json/json.h"
#include "fields/sampling_fields.h"
#include "text/unicode/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 4096;
constexpr double kMaxBias = 1e30;
constexpr size_t kMaxGrammarBytes = 256 << 10;
constexpr size_t kMaxMarkerBytes = 64;
constexpr size_t kMaxBadWords = 4096;
constexpr size_t kMaxBadWordBytes = 256;

template <typename T>
void require(bool holds, std::string_view name, T value, std::string_view rule) {
  if (!holds) fail<InvalidArgument>("{} is {}; it must be {}", name, value, rule);
}

void validate_biases(const SamplingParams& p) {
  for (const auto& [token, bias] : p.logit_bias) {
    require(std::abs(bias) <= kMaxBias || bias == -HUGE_VAL, "a logit_bias", bias,
            "from -1e30 to 1e30, or -inf");
  }
}

void validate_stopping(const SamplingParams& p) {
  require(p.min_tokens >= 0 && p.min_tokens <= p.max_tokens, "min_tokens", p.min_tokens,
          fmt::format("from 0 to max_tokens ({})", p.max_tokens));
  require(p.stop.size() <= kMaxStopStrings, "the number of stop strings", p.stop.size(),
          fmt::format("at most {}", kMaxStopStrings));
  for (const std::string& stop : p.stop) {
    require(!stop.empty() && stop.size() <= kMaxStopBytes, "the length of a stop string",
            stop.size(), fmt::format("from 1 to {} bytes", kMaxStopBytes));
    text::utf8::require_valid(stop, "a stop string");
  }
}

void validate_bad_words(const SamplingParams& p) {
  require(p.bad_words.size() <= kMaxBadWords, "the number of bad_words", p.bad_words.size(),
          fmt::format("at most {}", kMaxBadWords));
  for (const std::string& word : p.bad_words) {
    require(!word.empty() && word.size() <= kMaxBadWordBytes, "the length of one of bad_words",
            word.size(), fmt::format("from 1 to {} bytes", kMaxBadWordBytes));
    text::utf8::require_valid(word, "one of bad_words");
  }
}

void validate_structure(const SamplingParams& p) {
  const StructuredOutputs& wanted = p.structured_outputs;
  if (wanted == StructuredOutputs()) return;
  int kinds = wanted.choice.empty() ? 0 : 1;
  std::vector<std::string_view> texts = {wanted.json, wanted.regex, wanted.grammar};
  kinds += std::ranges::count_if(texts, [](std::string_view text) { return !text.empty(); });
  if (kinds != 1) {
    fail<InvalidArgument>(
        "structured output takes one of a JSON schema, a regex, a choice and a grammar, not {}",
        kinds);
  }
  if (p.ignore_eos)
    fail<InvalidArgument>("structured output ends at an EOS token, so ignore_eos must be off");
  const size_t marker_bytes = std::max(wanted.begins_after.size(), wanted.if_opened_by.size());
  require(marker_bytes <= kMaxMarkerBytes, "the length of begins_after or if_opened_by",
          marker_bytes, fmt::format("at most {} bytes", kMaxMarkerBytes));
  texts.insert(texts.end(), wanted.choice.begin(), wanted.choice.end());
  if (wanted.whitespace_pattern) texts.emplace_back(*wanted.whitespace_pattern);
  size_t bytes = wanted.choice.size();  // Even empty ones take room.
  for (const std::string_view text : texts) bytes += text.size();
  require(bytes <= kMaxGrammarBytes, "the size of the schema, regex, choices or grammar", bytes,
          fmt::format("at most {} bytes", kMaxGrammarBytes));
  texts.emplace_back(wanted.begins_after);
  for (const std::string_view text : texts) text::utf8::require_valid(text, "structured_outputs");
}

template <typename T>
void move_to_end(std::vector<T>& to, std::vector<T>& from) {
  std::ranges::move(from, std::back_inserter(to));
}

}  // namespace

void SamplingParams::validate() const {
  fields::check_ranges(fields::kSamplingFields, *this);
  validate_biases(*this);
  validate_stopping(*this);
  validate_bad_words(*this);
  validate_structure(*this);
  require(truncate_prompt_tokens != 0, "truncate_prompt_tokens", 0, "positive, or -1");
  require(prompt_logprobs_start >= 0, "prompt_logprobs_start", prompt_logprobs_start, "0 or more");
}

Chat Chat::of(const std::vector<ChatMessage>& messages) {
  Json::Array list;
  for (const auto& [role, content] : messages) {
    // JSON would replace the bad bytes without a word.
    text::utf8::require_valid(role, "a role");
    text::utf8::require_valid(content, "a message");
    list.emplace_back(Json::Object{{"role", role}, {"content", content}});
  }
  return {.messages_json = Json(std::move(list)).dump()};
}

void RequestOutput::append(RequestOutput piece) {
  id = piece.id;
  status = piece.status;
  error = std::move(piece.error);
  move_to_end(prompt_token_ids, piece.prompt_token_ids);
  move_to_end(prompt_logprobs, piece.prompt_logprobs);
  num_cached_tokens += piece.num_cached_tokens;
  for (CompletionOutput& news : piece.outputs) {
    const auto sample = std::ranges::lower_bound(outputs, news.index, {}, &CompletionOutput::index);
    if (sample == outputs.end() || sample->index != news.index) {
      outputs.insert(sample, std::move(news));
      continue;
    }
    sample->text += news.text;
    move_to_end(sample->token_ids, news.token_ids);
    move_to_end(sample->logprobs, news.logprobs);
    move_to_end(sample->token_weight_versions, news.token_weight_versions);
    sample->weight_version = news.weight_version;
    move_to_end(sample->token_adapter_versions, news.token_adapter_versions);
    sample->adapter_version = news.adapter_version;
    sample->routed_experts.append(news.routed_experts);
    move_to_end(sample->sampling_mask, news.sampling_mask);
    move_to_end(sample->drawn_logprobs, news.drawn_logprobs);
    if (sample->message && news.message) sample->message->append(*news.message);
    sample->finish_reason = news.finish_reason;
    sample->stop_reason = std::move(news.stop_reason);
  }
}

}  // namespace lockstep
