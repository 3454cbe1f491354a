#pragma once

#include <functional>
#include <map>
#include <memory>

#include "base/mailbox.h"
#include "worker/active_request.h"
#include "worker/host_detour.h"

namespace lockstep::worker {

/// The loop of a replica's leader: take commands, schedule, run, commit, report.
class Replica {
 public:
  struct Config {
    int index = 0;  ///< Among its driver's replicas.
    sched::Scheduler::Limits limits;
    sched::SamplingRules rules;
    int max_model_len = 0;
    std::shared_ptr<const text::Tokenizer> tokenizer;
    std::function<Samples(const sched::StepPlan&, const ProcessLogits&)> run_step;
    std::function<Status(const Control&)> run_control;
    std::function<void(Report)> report;
  };

  explicit Replica(Config config) : config_(std::move(config)), scheduler_(config_.limits) {}

  /// Returns when the mailbox is closed, having aborted and reported all requests.
  void serve(Mailbox<Command>& commands);

 private:
  bool can_step() const;
  bool take_commands(Mailbox<Command>& commands);
  void execute(Submit&& submit);
  void execute(const Abort& abort);
  void execute(const Control& control);
  void step();
  void process_logits(std::span<sched::Sequence* const> owners, const TensorView& logits);
  void commit(sched::Sequence& sequence, const SampleRow& row, const SampleResult& result,
              std::span<const TokenLogprob> logprobs);
  void report();

  Config config_;
  sched::Scheduler scheduler_;
  Status status_;
  std::map<RequestId, ActiveRequest> requests_;
  std::vector<RequestId> changed_;  // Since the last report.
  int64_t prompt_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  int64_t ended_samples_ = 0;
  int64_t reported_ended_samples_ = 0;
};

}  // namespace lockstep::worker
