#include "worker/replica.h"

#include <utility>

namespace lockstep::worker {
namespace {

// A report wakes the driver's thread, so with no output to bring it goes only now and then.
constexpr int64_t kStepsPerReport = 16;

}  // namespace

void Replica::serve(Mailbox<Command>& commands) {
  while (take_commands(commands)) {
    if (scheduler_.has_work()) {
      const sched::Step step = scheduler_.schedule();
      commit(step, config_.run_step(step.plan));
    }
    report();
  }
  for (const auto& [id, request] : requests_) execute(Abort{id});
  report();
}

// Waits only if there is nothing else to do. Returns false at the end of the commands.
bool Replica::take_commands(Mailbox<Command>& commands) {
  std::optional<Command> command = requests_.empty() ? commands.pop() : commands.try_pop();
  for (; command; command = commands.try_pop()) {
    std::visit([this](auto& held) { execute(std::move(held)); }, *command);
  }
  return !commands.is_drained();
}

void Replica::execute(Submit submit) {
  const RequestId id = submit.id;
  ActiveRequest& request = requests_
                               .try_emplace(id, std::move(submit), config_.rules,
                                            config_.max_model_len, config_.tokenizer.get())
                               .first->second;
  prompt_tokens_ += std::ssize(request.prompt());
  if (request.sequences().empty()) {
    request.finish_all(FinishReason::kLength);
    ended_samples_ += request.samples();
    changed_.push_back(id);
  } else {
    scheduler_.add(request.sequences(), request.prompt());
  }
}

void Replica::execute(Abort abort) {
  const auto found = requests_.find(abort.id);
  if (found == requests_.end()) return;
  scheduler_.remove(abort.id);
  ended_samples_ += found->second.unfinished();
  found->second.finish_all(FinishReason::kAbort);
  changed_.push_back(abort.id);
}

void Replica::commit(const sched::Step& step, const Samples& samples) {
  auto top = samples.top_logprobs.begin();
  for (size_t i = 0; i < step.owners.size(); ++i) {
    const SampleResult& result = samples.results[i];
    PositionLogprobs logprobs{result.logprob, result.rank, {top, top + result.top_logprobs}};
    top += result.top_logprobs;

    sched::Sequence& sequence = *step.owners[i];
    ActiveRequest& request = requests_.at(sequence.request);
    const int unfinished = request.unfinished();
    if (unfinished == 0) continue;  // It failed on an earlier row.
    if (result.token == kNoToken) {
      request.fail("no token can be drawn: the logits hold NaN or infinity, or all are masked");
      scheduler_.remove(sequence.request);
    } else if (step.plan.samples[i].scored != kNoToken) {
      request.add_prompt_logprobs(std::move(logprobs));
    } else {
      if (request.may_generate()) ++generated_tokens_;
      if (request.add_token(sequence, result.token, std::move(logprobs)))
        scheduler_.finish(sequence);
    }
    ended_samples_ += unfinished - request.unfinished();
    if (changed_.empty() || changed_.back() != sequence.request)
      changed_.push_back(sequence.request);
  }
}

void Replica::report() {
  Report report{.replica = config_.index, .ended_samples = ended_samples_};
  for (const RequestId id : std::exchange(changed_, {})) {
    const auto found = requests_.find(id);
    if (found == requests_.end()) continue;
    if (auto output = found->second.take_output()) report.outputs.push_back(std::move(*output));
    if (found->second.unfinished() == 0) requests_.erase(found);
  }

  const sched::Scheduler::Counters& counters = scheduler_.counters();
  const bool has_more_room =
      std::exchange(reported_ended_samples_, ended_samples_) != ended_samples_;
  if (report.outputs.empty() && !has_more_room && counters.steps % kStepsPerReport != 0) return;
  report.stats = {.steps = counters.steps,
                  .prompt_tokens = prompt_tokens_,
                  .generated_tokens = generated_tokens_,
                  .computed_tokens = counters.computed_tokens,
                  .cached_tokens = counters.cached_tokens,
                  .prefill_chunks = counters.prefill_chunks,
                  .preemptions = counters.preemptions,
                  .kv_tokens_in_use = int64_t{scheduler_.pool().in_use()} * kBlockTokens,
                  .peak_kv_tokens = int64_t{scheduler_.pool().peak_in_use()} * kBlockTokens};
  config_.report(std::move(report));
}

}  // namespace lockstep::worker
