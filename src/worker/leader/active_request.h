#pragma once

#include <optional>
#include <span>
#include <vector>

#include "sched/scheduler.h"
#include "text/reply/reply_parser.h"
#include "text/tokenizer/output_text.h"
#include "worker/peers/messages.h"

namespace lockstep::worker {

/// A request inside a replica: its samples, the rules that stop them, and their undelivered output.
class ActiveRequest {
 public:
  /// Without a tokenizer there is no text. `adapter` is null unless the request names a loaded one.
  /// If there are `arrivals`, it has only those of the request's samples.
  ActiveRequest(Submit submit, std::vector<MovedSample> arrivals, const LoadedAdapter* adapter,
                const sched::SamplingRules& rules, int max_model_len,
                const text::Tokenizer* tokenizer);
  ActiveRequest(const ActiveRequest&) = delete;
  ActiveRequest& operator=(const ActiveRequest&) = delete;

  std::span<const TokenId> prompt() const { return submit_.prompt; }
  std::span<sched::Sequence> sequences() { return sequences_; }
  const std::string& lora() const { return submit_.lora; }
  std::span<const image::PlacedImage> images() const { return submit_.images; }
  int samples() const { return submit_.params.n; }
  int unfinished() const { return unfinished_; }
  bool has_ended(const sched::Sequence& sequence) const {
    return samples_[sequence.index].has_ended();
  }
  bool may_generate() const { return token_limit_ > 0; }
  const LogitsProcessor* processor() const { return submit_.processor.get(); }
  const SamplingParams& params() const { return submit_.params; }
  /// It has constraints, and cannot be scheduled before use_filter().
  bool lacks_filter() const;
  void use_filter(std::shared_ptr<const sched::TokenFilter> filter);
  void add_to(sched::Scheduler& scheduler);
  LogitsRow logits_row(const sched::Sequence& sequence) const;

  void add_prompt_logprobs(PositionLogprobs logprobs);
  /// The positions whose experts it wants, now that the sequence's next token has been drawn.
  std::pair<int, int> missing_routes(const sched::Sequence& sequence) const;
  void add_routes(const sched::Sequence& sequence, const RoutedExperts& routes);
  /// Returns whether the sequence has ended.
  bool add_token(sched::Sequence& sequence, const SampleResult& drawn, PositionLogprobs logprobs,
                 int64_t weight_version);
  /// Ends all samples that are still running.
  void finish_all(FinishReason reason);
  /// With an error the request fails. It keeps its partial output either way.
  void abort(std::string error);
  /// Unless its first token is drawn, so that no prompt is scored by two versions of the weights.
  void restart_scoring();
  /// Goes on with that version of its adapter, if it is another.
  void follow_adapter(const LoadedAdapter& adapter, sched::Scheduler& scheduler);

  /// Appends its unfinished samples to the list.
  void list_progress(std::vector<sched::Progress>& list) const;
  /// Gives up the sequences of these indices, which then count as ended here.
  Handover hand_over(std::span<const int> indices, sched::Scheduler& scheduler);

  /// What is ready to be delivered: all at the end or after a handover, and the news of a stream.
  std::optional<RequestOutput> take_output(int64_t weight_version);

 private:
  struct Sample {
    CompletionOutput undelivered;
    std::optional<text::OutputText> text;
    std::optional<text::ReplyParser> reply;
    int routed_tokens = 0;
    bool has_news = false;
    bool has_tokens = false;
    bool has_left = false;

    bool has_ended() const {
      return has_left || undelivered.finish_reason != FinishReason::kUnfinished;
    }
  };

  void start_replies();
  void replay(Sample& sample, const MovedSample& arrival);
  bool may_move(int index, int generated) const;
  void check_stop(Sample& sample, TokenId token, int generated);
  void finish(Sample& sample, FinishReason reason, StopReason stop_reason = {});
  CompletionOutput take_news(Sample& sample, int64_t weight_version) const;

  Submit submit_;
  std::vector<MovedSample> arrivals_;
  const sched::SamplingRules& rules_;
  int64_t adapter_version_;
  int token_limit_;
  int unfinished_;
  std::vector<sched::ImageTile> tiles_;
  std::vector<sched::Sequence> sequences_;
  text::Texts markers_;
  std::vector<Sample> samples_;
  std::vector<PositionLogprobs> prompt_logprobs_;
  bool is_prompt_delivered_ = false;
  bool has_handed_over_ = false;  // Since its last output.
  std::string error_;
};

}  // namespace lockstep::worker
