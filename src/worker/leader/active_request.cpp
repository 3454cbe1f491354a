#include "worker/leader/active_request.h"

#include <algorithm>
#include <utility>

#include "grammar/compiler.h"

namespace lockstep::worker {
namespace {

bool contains(const std::vector<TokenId>& tokens, TokenId token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

std::vector<sched::ImageTile> tiles_of(std::span<const image::PlacedImage> images) {
  std::vector<sched::ImageTile> tiles;
  for (const image::PlacedImage& image : images) {
    for (size_t i = 0; i < image.tile_positions.size(); ++i)
      tiles.push_back({image.tile_positions[i], hash_bytes(std::to_string(i), image.hash)});
  }
  return tiles;
}

// `top` lists every token that could have been drawn, and is left with those that were asked for.
std::vector<TokenId> take_mask(const SamplingParams& params, TokenId token,
                               std::vector<TokenLogprob>& top) {
  std::vector<TokenId> mask(top.size());
  std::ranges::transform(top, mask.begin(), &TokenLogprob::token);
  std::ranges::sort(mask);
  const int wanted = params.logprobs.value_or(0);
  if (wanted >= 0 && wanted < std::ssize(top)) top = std::vector(top.begin(), top.begin() + wanted);
  return params.temperature > 0 ? mask : std::vector{token};
}

bool completes_reply(text::OutputText& text, text::ReplyParser& reply) {
  reply.push(text.take_with_markers());
  return reply.is_complete();
}

}  // namespace

ActiveRequest::ActiveRequest(Submit submit, std::vector<MovedSample> arrivals,
                             const LoadedAdapter* adapter, const sched::SamplingRules& rules,
                             int max_model_len, const text::Tokenizer* tokenizer)
    : submit_(std::move(submit)),
      arrivals_(std::move(arrivals)),
      rules_(rules),
      adapter_version_(adapter != nullptr ? adapter->info.version : 0),
      token_limit_(std::min<int>(submit_.params.max_tokens, max_model_len - submit_.prompt.size())),
      unfinished_(arrivals_.empty() ? submit_.params.n : static_cast<int>(arrivals_.size())),
      tiles_(tiles_of(submit_.images)),
      samples_(unfinished_),
      is_prompt_delivered_(!arrivals_.empty()) {
  const SamplingParams& params = submit_.params;
  for (int index = 0; index < unfinished_; ++index) {
    Sample& sample = samples_[index];
    sample.undelivered.index = arrivals_.empty() ? index : arrivals_[index].index;
    const auto seed =
        static_cast<int64_t>(static_cast<uint64_t>(*params.seed) + sample.undelivered.index);
    if (params.temperature > 0) sample.undelivered.seed = seed;
    if (tokenizer != nullptr) sample.text.emplace(*tokenizer, submit_.prompt, params);
    // A request that only scores its prompt runs one sequence, and discards the token it draws.
    if (may_generate() || (index == 0 && params.prompt_logprobs)) {
      sequences_.push_back({submit_.id, index, sched::SamplingState(rules, params, seed),
                            processor() != nullptr && may_generate(),
                            static_cast<int>(submit_.prompt.size()) + token_limit_,
                            adapter != nullptr ? adapter->id : kNoAdapter, tiles_,
                            hash_bytes(submit_.cache_salt)});
      sequences_.back().priority = submit_.priority;
    }
  }
  use_filter(submit_.filter);
  if (submit_.reply && tokenizer != nullptr) start_replies();
  for (size_t i = 0; i < arrivals_.size(); ++i) replay(samples_[i], arrivals_[i]);
}

// Brings its text and its reply to where they were, and drops what has been reported of them.
void ActiveRequest::replay(Sample& sample, const MovedSample& arrival) {
  int generated = 0;
  for (const TokenId token : arrival.tokens) check_stop(sample, token, ++generated);
  check_invariant(!sample.has_ended(), "a sample that has moved is unfinished");
  sample.has_tokens = true;
  sample.routed_tokens = static_cast<int>(prompt().size()) + generated - 1;
  sample.undelivered.weight_version = arrival.weight_version;
  sample.undelivered.adapter_version = arrival.adapter_version;
  take_news(sample, arrival.weight_version);
}

void ActiveRequest::start_replies() {
  markers_ = text::markers_of(*submit_.reply);
  const Hash128 prompt_hash =
      hash_bytes({reinterpret_cast<const char*>(prompt().data()), prompt().size_bytes()});
  for (Sample& sample : samples_) {
    sample.text->watch_for(markers_);
    sample.reply.emplace(*submit_.reply, prompt_hash);
  }
}

bool ActiveRequest::lacks_filter() const {
  return !submit_.filter && grammar::has_constraints(submit_.params);
}

void ActiveRequest::use_filter(std::shared_ptr<const sched::TokenFilter> filter) {
  submit_.filter = std::move(filter);
  for (sched::Sequence& sequence : sequences_) sequence.sampling.use_filter(submit_.filter.get());
}

void ActiveRequest::add_to(sched::Scheduler& scheduler) {
  if (arrivals_.empty()) return scheduler.add(sequences_, prompt());
  for (sched::Sequence& sequence : sequences_)
    scheduler.resume(sequence, prompt(), arrivals_[sequence.index].tokens);
}

LogitsRow ActiveRequest::logits_row(const sched::Sequence& sequence) const {
  return {prompt(), std::span(sequence.tokens).subspan(sequence.prompt_length),
          submit_.processor_argument.get()};
}

void ActiveRequest::add_prompt_logprobs(PositionLogprobs logprobs) {
  prompt_logprobs_.push_back(std::move(logprobs));
}

std::pair<int, int> ActiveRequest::missing_routes(const sched::Sequence& sequence) const {
  if (!submit_.params.return_routed_experts) return {};
  return {samples_[sequence.index].routed_tokens, sequence.length() - (may_generate() ? 0 : 1)};
}

void ActiveRequest::add_routes(const sched::Sequence& sequence, const RoutedExperts& routes) {
  Sample& sample = samples_[sequence.index];
  sample.undelivered.routed_experts.append(routes);
  sample.routed_tokens = sequence.length();
}

bool ActiveRequest::add_token(sched::Sequence& sequence, const SampleResult& drawn,
                              PositionLogprobs logprobs, int64_t weight_version) {
  if (!may_generate()) {
    finish_all(FinishReason::kLength);
    return true;
  }
  const TokenId token = drawn.token;
  sequence.append(token);
  Sample& sample = samples_[sequence.index];
  sample.has_news = sample.has_tokens = true;
  sample.undelivered.token_ids.push_back(token);
  sample.undelivered.weight_version = weight_version;
  sample.undelivered.token_weight_versions.push_back(weight_version);
  sample.undelivered.adapter_version = adapter_version_;
  if (!lora().empty()) sample.undelivered.token_adapter_versions.push_back(adapter_version_);
  if (submit_.params.return_sampling_mask)
    sample.undelivered.sampling_mask.push_back(take_mask(submit_.params, token, logprobs.top));
  if (submit_.params.return_drawn_logprobs)
    sample.undelivered.drawn_logprobs.push_back(drawn.drawn_logprob);
  if (submit_.params.logprobs) sample.undelivered.logprobs.push_back(std::move(logprobs));
  check_stop(sample, token, static_cast<int>(sequence.tokens.size()) - sequence.prompt_length);
  if (has_ended(sequence)) sequence.sampling.end();
  return has_ended(sequence);
}

void ActiveRequest::check_stop(Sample& sample, TokenId token, int generated) {
  const SamplingParams& params = submit_.params;
  const bool may_stop = generated >= params.min_tokens;
  const bool is_eos = !params.ignore_eos && contains(rules_.eos_token_ids, token);
  // A grammar lets a stop token through before min_tokens only if nothing else could follow.
  const bool heeds_tokens = may_stop || params.structured_outputs.is_set();
  if (heeds_tokens && (is_eos || contains(params.stop_token_ids, token))) {
    if (sample.text && params.include_stop_str_in_output)
      sample.text->push(token, /*may_stop=*/false);
    finish(sample, FinishReason::kStop, is_eos ? StopReason() : StopReason(token));
  } else if (auto stop = sample.text ? sample.text->push(token, may_stop) : std::nullopt) {
    finish(sample, FinishReason::kStop, std::move(*stop));
  } else if (sample.reply && completes_reply(*sample.text, *sample.reply) && may_stop) {
    finish(sample, FinishReason::kStop);
  } else if (generated == token_limit_) {
    finish(sample, FinishReason::kLength);
  }
}

void ActiveRequest::finish(Sample& sample, FinishReason reason, StopReason stop_reason) {
  sample.undelivered.finish_reason = reason;
  sample.undelivered.stop_reason = std::move(stop_reason);
  if (sample.text) sample.text->finish();
  if (sample.reply) {
    const bool has_stopped = reason == FinishReason::kStop;
    sample.reply->finish(sample.text->take_with_markers(), has_stopped);
    if (has_stopped && sample.reply->has_called())
      sample.undelivered.finish_reason = FinishReason::kToolCalls;
  }
  sample.has_news = true;
  --unfinished_;
}

void ActiveRequest::finish_all(FinishReason reason) {
  for (Sample& sample : samples_) {
    if (!sample.has_ended()) finish(sample, reason);
  }
}

void ActiveRequest::abort(std::string error) {
  error_ = std::move(error);
  finish_all(FinishReason::kAbort);
}

void ActiveRequest::restart_scoring() {
  if (unfinished_ == 0 || samples_[0].has_tokens) return;
  prompt_logprobs_.clear();
  sequences_[0].next_scored = sequences_[0].sampling.first_scored();
}

void ActiveRequest::follow_adapter(const LoadedAdapter& adapter, sched::Scheduler& scheduler) {
  if (unfinished_ == 0 || adapter.info.version == adapter_version_) return;
  adapter_version_ = adapter.info.version;
  scheduler.change_adapter(sequences_, adapter.id);
  restart_scoring();
}

void ActiveRequest::list_progress(std::vector<sched::Progress>& list) const {
  for (const sched::Sequence& sequence : sequences_) {
    if (has_ended(sequence)) continue;
    const int generated = sequence.length() - sequence.prompt_length;
    list.push_back({.request = submit_.id,
                    .index = sequence.index,
                    .prompt = static_cast<int>(prompt().size()),
                    .generated = generated,
                    .remaining = sched::expect_remaining(params(), generated, token_limit_),
                    .most_remaining = token_limit_ - generated,
                    .tiles = static_cast<int>(tiles_.size()),
                    .may_move = may_move(sequence.index, generated)});
  }
}

// The prompt has been scored once the first sample has a token. A sample that has moved stays until
// its output has doubled, so all its moves together compute its output again less than twice.
bool ActiveRequest::may_move(int index, int generated) const {
  const int64_t least = arrivals_.empty() ? 1 : 2 * std::ssize(arrivals_[index].tokens);
  return processor() == nullptr && samples_[0].has_tokens && generated >= least;
}

Handover ActiveRequest::hand_over(std::span<const int> indices, sched::Scheduler& scheduler) {
  Handover handover{submit_};
  for (const int index : indices) {
    sched::Sequence& sequence = sequences_[index];
    const CompletionOutput& output = samples_[index].undelivered;
    handover.samples.push_back(
        {output.index,
         {sequence.tokens.begin() + sequence.prompt_length, sequence.tokens.end()},
         output.weight_version,
         output.adapter_version});
    scheduler.withdraw(sequence);
    sequence.sampling.end();
    samples_[index].has_left = true;
    --unfinished_;
  }
  std::ranges::sort(handover.samples, {}, &MovedSample::index);
  has_handed_over_ = true;
  return handover;
}

std::optional<RequestOutput> ActiveRequest::take_output(int64_t weight_version) {
  const bool is_due = std::exchange(has_handed_over_, false);
  if (unfinished_ > 0 && !submit_.stream && !is_due) return std::nullopt;
  RequestOutput output{.id = submit_.id, .error = error_};
  if (unfinished_ == 0)
    output.status = error_.empty() ? RequestStatus::kFinished : RequestStatus::kFailed;
  for (Sample& sample : samples_) {
    if (std::exchange(sample.has_news, false))
      output.outputs.push_back(take_news(sample, weight_version));
  }
  if (output.outputs.empty() && !is_due) return std::nullopt;

  if (!std::exchange(is_prompt_delivered_, true)) {
    output.prompt_token_ids = submit_.prompt;
    output.prompt_logprobs = std::move(prompt_logprobs_);
    if (!sequences_.empty()) output.num_cached_tokens = sequences_[0].cached_tokens.value_or(0);
  }
  return output;
}

CompletionOutput ActiveRequest::take_news(Sample& sample, int64_t weight_version) const {
  CompletionOutput& rest = sample.undelivered;
  return {.index = rest.index,
          .text = sample.text ? sample.text->take() : "",
          .token_ids = std::exchange(rest.token_ids, {}),
          .logprobs = std::exchange(rest.logprobs, {}),
          .finish_reason = rest.finish_reason,
          .stop_reason = rest.stop_reason,
          .seed = rest.seed,
          .weight_version = sample.has_tokens ? rest.weight_version : weight_version,
          .token_weight_versions = std::exchange(rest.token_weight_versions, {}),
          .adapter_version = sample.has_tokens ? rest.adapter_version : adapter_version_,
          .token_adapter_versions = std::exchange(rest.token_adapter_versions, {}),
          .routed_experts = std::exchange(rest.routed_experts, {}),
          .sampling_mask = std::exchange(rest.sampling_mask, {}),
          .drawn_logprobs = std::exchange(rest.drawn_logprobs, {}),
          .message = sample.reply ? std::optional(sample.reply->take()) : std::nullopt};
}

}  // namespace lockstep::worker
