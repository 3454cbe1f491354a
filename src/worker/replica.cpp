#include "worker/replica.h"

#include <cxxabi.h>

#include <algorithm>
#include <utility>

namespace lockstep::worker {
namespace {

// A report wakes the driver's thread, so with no output to bring it goes only now and then.
constexpr int64_t kStepsPerReport = 16;

// Returns what the user's code threw, whatever its type.
std::optional<std::string> try_processor(const LogitsProcessor& processor, const TensorView& logits,
                                         std::span<const LogitsRow> rows) {
  try {
    processor(logits, rows);
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being ended.
  } catch (...) {
    return "it threw something that is no std::exception";
  }
}

}  // namespace

void Replica::serve(Mailbox<Command>& commands) {
  while (take_commands(commands)) {
    if (can_step()) step();
    report();
  }
  for (const auto& [id, request] : requests_) execute(Abort{id});
  report();
}

// The promise of no mixed weights comes down to this test.
bool Replica::can_step() const {
  return status_.can_serve() && !status_.is_updating && scheduler_.has_work();
}

// Waits only if there is nothing else to do. Returns false at the end of the commands.
bool Replica::take_commands(Mailbox<Command>& commands) {
  std::optional<Command> command = can_step() ? commands.try_pop() : commands.pop();
  for (; command; command = commands.try_pop()) {
    std::visit([this](auto& held) { execute(std::move(held)); }, *command);
  }
  return !commands.is_drained();
}

void Replica::execute(Submit&& submit) {
  const RequestId id = submit.id;
  const auto added = requests_.try_emplace(id, std::move(submit), config_.rules,
                                           config_.max_model_len, config_.tokenizer.get());
  ActiveRequest& request = added.first->second;
  prompt_tokens_ += std::ssize(request.prompt());
  if (request.sequences().empty()) {
    request.finish_all(FinishReason::kLength);
    ended_samples_ += request.samples();
    changed_.push_back(id);
  } else {
    scheduler_.add(request.sequences(), request.prompt());
  }
}

void Replica::execute(const Abort& abort) {
  const auto found = requests_.find(abort.id);
  if (found == requests_.end() || found->second.unfinished() == 0) return;
  scheduler_.remove(abort.id);
  ended_samples_ += found->second.unfinished();
  found->second.abort(abort.error);
  changed_.push_back(abort.id);
}

void Replica::execute(const Control& control) {
  const int64_t version = status_.weight_version;
  status_ = config_.run_control(control);
  const bool has_new_weights = status_.weight_version != version;
  if (has_new_weights || status_.asleep.kv_cache || control.kind == Control::Kind::kResetCache)
    scheduler_.forget_kv();
  if (!has_new_weights) return;
  for (auto& [id, request] : requests_) request.restart_scoring();
}

void Replica::step() {
  const sched::Step step = scheduler_.schedule();
  const Samples samples = config_.run_step(step.plan, [&](size_t first, const TensorView& logits) {
    process_logits(std::span(step.hosted_owners).subspan(first, logits.shape[0]), logits);
  });
  auto result = samples.results.begin();
  std::span<const TokenLogprob> logprobs = samples.logprobs;
  const auto commit_all = [&](std::span<const SampleRow> rows,
                              std::span<sched::Sequence* const> owners) {
    for (size_t i = 0; i < rows.size(); ++i) {
      commit(*owners[i], rows[i], *result++, logprobs);
      logprobs = logprobs.subspan(rows[i].logprobs_room());
    }
  };
  commit_all(step.plan.samples, step.owners);
  commit_all(step.plan.hosted_samples, step.hosted_owners);
}

// Each run of rows with one processor is one call.
void Replica::process_logits(std::span<sched::Sequence* const> owners, const TensorView& logits) {
  const auto request_at = [&](size_t row) -> ActiveRequest& {
    return requests_.at(owners[row]->request);
  };
  for (size_t first = 0, end = 0; first < owners.size(); first = end) {
    const LogitsProcessor* processor = request_at(first).processor();
    std::vector<LogitsRow> rows;
    for (; end < owners.size() && request_at(end).processor() == processor; ++end) {
      rows.push_back(request_at(end).logits_row(*owners[end]));
    }
    const auto error = try_processor(*processor, logits.narrow(0, first, end - first), rows);
    if (!error) continue;
    const std::string cause = "the logits processor failed: " + *error;
    for (size_t row = first; row < end; ++row) execute(Abort{owners[row]->request, cause});
  }
}

void Replica::commit(sched::Sequence& sequence, const SampleRow& row, const SampleResult& result,
                     std::span<const TokenLogprob> logprobs) {
  ActiveRequest& request = requests_.at(sequence.request);
  const int unfinished = request.unfinished();
  if (unfinished == 0) return;  // It has failed earlier in this step.
  if (result.token == kNoToken) {
    return execute(
        Abort{sequence.request,
              "no token can be drawn: the logits hold NaN or infinity, or all are masked"});
  }
  const auto listed = logprobs.first(row.listed_tokens);
  const auto top = logprobs.subspan(row.listed_tokens, result.top_logprobs);
  PositionLogprobs position{
      result.logprob, result.rank, {top.begin(), top.end()}, {listed.begin(), listed.end()}};
  if (row.scored != kNoToken) return request.add_prompt_logprobs(std::move(position));

  if (request.may_generate()) ++generated_tokens_;
  if (request.add_token(sequence, result.token, std::move(position), status_.weight_version))
    scheduler_.finish(sequence);
  ended_samples_ += unfinished - request.unfinished();
  if (changed_.empty() || changed_.back() != sequence.request) changed_.push_back(sequence.request);
}

void Replica::report() {
  Report report{.replica = config_.index, .ended_samples = ended_samples_};
  for (const RequestId id : std::exchange(changed_, {})) {
    const auto found = requests_.find(id);
    if (found == requests_.end()) continue;
    if (auto output = found->second.take_output(status_.weight_version))
      report.outputs.push_back(std::move(*output));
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
