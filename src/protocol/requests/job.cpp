#include "protocol/requests/job.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"
#include "fields/request_fields.h"
#include "protocol/requests/http_error.h"

namespace lockstep::protocol {
namespace {

// At most. -1 for all is left to the engine, which knows the vocabulary and has its own limit.
double logprobs_in_reply(const Request& request, int max_model_len) {
  const SamplingParams& params = request.params;
  const auto per_position = [&](std::optional<int> top) {
    return top ? 1.0 + std::max(*top, 0) + static_cast<double>(params.logprob_token_ids.size()) : 0;
  };
  const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt);
  const bool has_length = tokens != nullptr && request.images.empty();
  const double prompt = std::min(has_length ? static_cast<double>(tokens->size()) : HUGE_VAL,
                                 static_cast<double>(max_model_len));
  const double output = std::clamp(params.max_tokens, 0, max_model_len);
  return params.n *
         (prompt * per_position(params.prompt_logprobs) + output * per_position(params.logprobs));
}

// Images, biases and stop lists are copied for each prompt or sample that shares them.
int64_t expanded_bytes(const Request& request) {
  constexpr size_t kMapNodeBytes = 48;
  const SamplingParams& params = request.params;
  size_t per_sample = params.logit_bias.size() * kMapNodeBytes;
  per_sample += (params.stop_token_ids.size() + params.logprob_token_ids.size()) * sizeof(TokenId);
  for (const std::string& stop : params.stop) per_sample += sizeof(std::string) + stop.size();
  size_t per_prompt = 2 * sizeof(Query) + request.cache_salt.size();
  const StructuredOutputs& wanted = params.structured_outputs;
  per_prompt += wanted.json.size() + wanted.regex.size() + wanted.grammar.size();
  per_prompt += params.allowed_token_ids.size() * sizeof(TokenId);
  for (const auto* texts : {&wanted.choice, &params.bad_words}) {
    for (const std::string& text : *texts) per_prompt += sizeof(std::string) + text.size();
  }
  if (const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt))
    per_prompt += tokens->size() * sizeof(TokenId);
  if (const auto* chat = std::get_if<Chat>(&request.prompt))
    per_prompt += chat->messages_json.size() + chat->variables_json.size() +
                  chat->required_prefix_token_ids.size() * sizeof(TokenId);
  for (const Image& image : request.images) {
    per_prompt += sizeof image + std::get<ImageReference>(image).text.size();
  }
  return static_cast<int64_t>(per_prompt + per_sample * params.n);
}

}  // namespace

std::string Catalog::adapter_of(const std::optional<std::string>& model) const {
  if (!model || model->empty() || *model == model_name) return "";
  if (std::ranges::find(adapters, *model, &AdapterInfo::name) != adapters.end()) return *model;
  fail_unknown_model(*model);
}

void fail_unknown_model(std::string_view name) {
  throw HttpError(Status::kNotFound, "the model {} does not exist; /v1/models lists those that do",
                  Json(name).excerpt());
}

bool Query::is_named(std::string_view name) const {
  if (!name.starts_with(id)) return false;
  for (int sample = 0; sample < request.params.n; ++sample) {
    if (name == sample_id(id, request.params.n, sample)) return true;
  }
  return name == id;
}

std::string sample_id(const std::string& query_id, int n, int sample) {
  return n == 1 ? query_id : fmt::format("{}_{}", query_id, sample);
}

void Job::add(Query query, const Catalog& catalog) {
  constexpr size_t kMaxIdBytes = 256;
  if (query.id.size() > kMaxIdBytes)
    fail<InvalidArgument>("a request's id is longer than the limit of {} bytes", kMaxIdBytes);
  const SamplingParams& params = query.request.params;
  if (params.n < 1 || params.n > Limits::kSamplesPerPrompt) {
    fail<InvalidArgument>("n is {}; it must be from 1 to the limit of {}", params.n,
                          Limits::kSamplesPerPrompt);
  }
  check_top_logprobs(params, catalog.limits.max_logprobs);

  samples_ += params.n;
  if (samples_ > catalog.limits.max_queued_requests) {
    fail<InvalidArgument>(
        "prompts x n is more than the queue's limit of {} (--max-queued-requests)",
        catalog.limits.max_queued_requests);
  }
  logprobs_ += logprobs_in_reply(query.request, catalog.max_model_len);
  if (logprobs_ > Limits::kLogprobsPerReply) {
    fail<InvalidArgument>(
        "the reply could hold more than the limit of {} log-probabilities; lower max_tokens or n",
        Limits::kLogprobsPerReply);
  }
  bytes_ += expanded_bytes(query.request);
  catalog.require_memory(bytes_);
  query.request.inline_images_only = true;
  queries_.push_back(std::move(query));
}

Prompts::Prompts(const Json& given, size_t limit) {
  if (!given.is_string() && !given.is_array()) {
    fail<InvalidArgument>("expected a text, token ids or a list of either, not {}",
                          given.excerpt());
  }
  is_batch = given.is_array() && !given.as_array().empty() && !given.as_array()[0].is_number();
  if (!is_batch) {
    items.push_back(&given);
    return;
  }
  if (given.as_array().size() > limit) {
    fail<InvalidArgument>("there are {} prompts; the limit is {} prompts per request",
                          given.as_array().size(), limit);
  }
  for (const Json& item : given.as_array()) items.push_back(&item);
}

std::vector<TokenId> tokens_of(const Json& prompt, const SamplingParams& params,
                               const Catalog& catalog, bool add_special_tokens) {
  if (!prompt.is_string()) return parse_token_ids(prompt);
  return catalog.tokenize(prompt.as_string(), add_special_tokens,
                          params.truncate_prompt_tokens.has_value());
}

std::string random_id() {
  thread_local std::mt19937_64 bits = [] {
    std::random_device entropy;
    std::seed_seq seeds{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seeds);
  }();
  return fmt::format("{:016x}{:016x}", bits(), bits());
}

}  // namespace lockstep::protocol
