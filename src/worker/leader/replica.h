#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "base/mailbox.h"
#include "image/prompt.h"
#include "sched/route_cache.h"
#include "worker/leader/active_request.h"
#include "worker/leader/drafter.h"
#include "worker/leader/masks.h"
#include "worker/leader/pipeline.h"
#include "worker/leader/replica_sync.h"
#include "worker/leader/stopwatch.h"

namespace lockstep::worker {

/// The loop of a replica's leader: take commands, schedule, run, commit, report. On a platform that
/// runs ahead of the host, such as a GPU, it queues each step before it commits the results of the
/// previous one. In a pipeline it keeps a step in flight for each stage.
class Replica {
 public:
  struct Config {
    int index = 0;  ///< Among its driver's replicas.
    sched::Scheduler::Limits limits;
    sched::SamplingRules rules;
    int max_model_len = 0;
    Drafter::Config drafting;
    bool resets_alone = false;  ///< No other replica hears of its reset_prefix_cache.
    std::shared_ptr<const text::Tokenizer> tokenizer;
    const image::Processor* image_processor = nullptr;
    std::function<void(EngineStats&)> add_rank_stats;
    std::function<void(Report)> report;
  };

  Replica(Config config, Pipeline& pipeline)
      : config_(std::move(config)),
        pipeline_(pipeline),
        scheduler_(config_.limits),
        drafter_(config_.drafting, config_.limits, scheduler_, pipeline_),
        compiler_(config_.tokenizer, config_.rules.vocab_size) {}

  /// Once the mailbox is closed it aborts and reports all requests, and returns when `sync` says
  /// that it may leave.
  void serve(Mailbox<Command>& commands, ReplicaSync& sync);

 private:
  struct StepInFlight {
    sched::ScheduledStep step;
    ModelRunner::Ticket ticket;
    /// These have ended and been reported, and no later step refers to them.
    std::vector<RequestId> delivered;
  };

  bool can_step() const;
  bool has_rows_in_flight() const;
  bool prepare_step();
  void take_commands(Mailbox<Command>& commands);
  void wait(Mailbox<Command>& commands, ReplicaSync& sync);
  void dispatch(Command command);
  void execute(Submit&& submit);
  ActiveRequest& add_request(Submit&& submit, std::vector<MovedSample>&& arrivals = {});
  void start(RequestId id, ActiveRequest& request);
  void queue_compiled_requests();
  void execute(const Abort& abort);
  void execute(const Control& control);
  static void execute(Nudge /*nudge*/) {}
  void make_call(const Control& control);
  const LoadedAdapter* find_adapter(const std::string& name) const;
  std::optional<std::string> why_adapter_is_lost(const Submit& submit) const;
  void follow_adapters();
  void step(bool has_work);
  void collect_until(size_t steps_in_flight);
  void draft_after(const sched::ScheduledStep& step);
  void cut_tiles(sched::ScheduledStep& step);
  void commit_all(const sched::ScheduledStep& step, const Samples& samples);

  // These three are in replica_moving.cpp.
  std::vector<sched::Progress> choose_moves(const AskForSamples& ask) const;
  void execute(const AskForSamples& ask);
  void execute(Handover&& handover);

  ProcessLogits processor_for(const sched::ScheduledStep& step);
  void process_logits(std::span<sched::Sequence* const> owners, const TensorView& logits);
  bool commit(const sched::StepPlan& plan, sched::Sequence& sequence, const SampleRow& row,
              const SampleResult& result, std::span<const TokenLogprob> logprobs);
  void drop(RequestId id);
  void report(int most_unreported_steps);

  Config config_;
  Pipeline& pipeline_;
  sched::Scheduler scheduler_;
  Drafter drafter_;
  std::function<void()> wake_;
  BackgroundCompiler compiler_;
  sched::RouteCache routes_;
  image::TileCutter tile_cutter_;
  Status status_;
  std::optional<Control> call_;  // Waits here until the other replicas make the same call.
  bool is_closed_ = false;
  std::map<RequestId, ActiveRequest> requests_;
  std::vector<RequestId> changed_;                  // Since the last report.
  std::optional<std::vector<Handover>> handovers_;  // For the next report.
  std::deque<StepInFlight> in_flight_;
  Stopwatch scheduling_;  // It leaves out the model's steps, control calls and all waits.
  int64_t moved_samples_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  int64_t ended_samples_ = 0;
  int64_t reported_ended_samples_ = 0;
  int unreported_steps_ = 0;  // Empty ones too, which change the experts' load.
};

}  // namespace lockstep::worker
