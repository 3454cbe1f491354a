#include "worker/leader/replica.h"

#include <cxxabi.h>

#include <algorithm>
#include <utility>

namespace lockstep::worker {
namespace {

// Each report wakes the driver's thread, so one that has only counters is sent this rarely.
constexpr int kStepsPerReport = 16;

bool resets_cache(const Control& control) {
  return std::holds_alternative<control::ResetPrefixCache>(control);
}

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

void Replica::serve(Mailbox<Command>& commands, ReplicaSync& sync) {
  wake_ = [&commands] { commands.push(Nudge()); };
  while (true) {
    take_commands(commands);
    queue_compiled_requests();
    const bool has_step = prepare_step();
    report(kStepsPerReport);
    const ReplicaSync::Vote vote{has_step, call_.has_value(), is_closed_ && !call_};
    const ReplicaSync::Next next = scheduling_.leave_out([&] { return sync.decide(vote); });
    if (next == ReplicaSync::Next::kWait && has_rows_in_flight()) {
      collect_until(in_flight_.size() - 1);
      continue;
    }
    if (next != ReplicaSync::Next::kStep) collect_until(0);
    switch (next) {
      case ReplicaSync::Next::kWait: wait(commands, sync); break;
      case ReplicaSync::Next::kStep: step(has_step); break;
      case ReplicaSync::Next::kCall:
        make_call(std::exchange(call_, {}).value_or(control::Shutdown()));
        break;
      case ReplicaSync::Next::kLeave: return;
    }
  }
}

// This test keeps the promise of no mixed weights: no step runs while an update is open.
bool Replica::can_step() const {
  return status_.can_serve() && !status_.is_updating && scheduler_.has_work();
}

bool Replica::has_rows_in_flight() const {
  return std::ranges::any_of(in_flight_,
                             [](const StepInFlight& one) { return !one.step.plan.tokens.empty(); });
}

// Collects the steps that must end before the next is planned, and returns whether there is a next.
// Waiting here stalls all replicas that share experts. So an empty step, which only runs this
// replica's experts for the others, stays in flight. So do a pipeline's steps while it has nothing
// to add to them, since the others may have.
bool Replica::prepare_step() {
  if (!has_rows_in_flight()) return can_step();
  if (!call_ && can_step()) {
    if (scheduler_.can_plan_ahead()) return true;
    if (config_.limits.stages > 1) return false;
  }
  collect_until(0);
  return can_step();
}

void Replica::take_commands(Mailbox<Command>& commands) {
  while (std::optional<Command> command = commands.try_pop()) dispatch(std::move(*command));
  if (is_closed_ || !commands.is_drained()) return;
  is_closed_ = true;
  for (const auto& [id, request] : requests_) execute(Abort{id});
}

void Replica::wait(Mailbox<Command>& commands, ReplicaSync& sync) {
  report(0);
  if (is_closed_) return scheduling_.leave_out([&] { sync.wait_for_wakeup(); });
  std::optional<Command> command = scheduling_.leave_out([&] { return commands.pop(); });
  if (command) dispatch(std::move(*command));
}

void Replica::dispatch(Command command) {
  std::visit([this](auto& held) { this->execute(std::move(held)); }, command);
}

void Replica::execute(Submit&& submit) {
  const RequestId id = submit.id;
  const std::optional<std::string> lost = why_adapter_is_lost(submit);
  ActiveRequest& request = add_request(std::move(submit));
  prompt_tokens_ += std::ssize(request.prompt());
  if (lost) {
    execute(Abort{id, *lost});
  } else if (request.sequences().empty()) {
    request.finish_all(FinishReason::kLength);
    ended_samples_ += request.samples();
    changed_.push_back(id);
  } else {
    start(id, request);
  }
}

ActiveRequest& Replica::add_request(Submit&& submit, std::vector<MovedSample>&& arrivals) {
  const RequestId id = submit.id;
  const LoadedAdapter* adapter = find_adapter(submit.lora);
  const auto added =
      requests_.try_emplace(id, std::move(submit), std::move(arrivals), adapter, config_.rules,
                            config_.max_model_len, config_.tokenizer.get());
  return added.first->second;
}

void Replica::start(RequestId id, ActiveRequest& request) {
  if (request.lacks_filter()) return compiler_.start(id, request.params(), wake_);
  request.add_to(scheduler_);
}

void Replica::queue_compiled_requests() {
  while (std::optional<BackgroundCompiler::Result> compiled = compiler_.take()) {
    const auto found = requests_.find(compiled->id);
    if (found == requests_.end() || found->second.unfinished() == 0) continue;
    if (!compiled->filter) {
      execute(Abort{compiled->id, compiled->error});
      continue;
    }
    found->second.use_filter(std::move(compiled->filter));
    found->second.add_to(scheduler_);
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
  if (config_.resets_alone && resets_cache(control)) return make_call(control);
  check_invariant(!call_, "control calls come one at a time");
  call_ = control;
}

void Replica::make_call(const Control& control) {
  collect_until(0);
  const int64_t version = status_.weight_version;
  status_ = scheduling_.leave_out([&] { return pipeline_.execute(control); });
  const bool has_new_weights = status_.weight_version != version;
  if (has_new_weights || status_.asleep.kv_cache || resets_cache(control)) scheduler_.forget_kv();
  ++unreported_steps_;  // The KV in use may have changed.
  follow_adapters();
  if (!has_new_weights) return;
  for (auto& [id, request] : requests_) request.restart_scoring();
}

const LoadedAdapter* Replica::find_adapter(const std::string& name) const {
  const auto found = status_.adapters.find(name);
  return found != status_.adapters.end() ? &found->second : nullptr;
}

// Another thread may have removed or replaced the adapter while the request was on its way here. An
// adapter that a trainer has updated in place has no source, and still counts as the same one.
std::optional<std::string> Replica::why_adapter_is_lost(const Submit& submit) const {
  if (submit.lora.empty()) return std::nullopt;
  const LoadedAdapter* adapter = find_adapter(submit.lora);
  if (adapter == nullptr) return describe_unknown_adapter(submit.lora, status_.adapters);
  const std::string& source = adapter->info.source;
  if (submit.lora_source.empty() || source.empty() || source == submit.lora_source)
    return std::nullopt;
  return fmt::format(
      "the request asks for the adapter {}, but \"{}\" has been loaded from {} since",
      submit.lora_source, submit.lora, source);
}

// For the requests that were kept while their adapter was replaced or removed.
void Replica::follow_adapters() {
  for (auto& [id, request] : requests_) {
    if (request.lora().empty()) continue;
    if (const LoadedAdapter* adapter = find_adapter(request.lora())) {
      request.follow_adapter(*adapter, scheduler_);
    } else {
      execute(Abort{id, describe_removed_adapter(request.lora())});
    }
  }
}

// If this replica has no work, its step is empty, and only runs its experts on the other replicas'
// tokens.
void Replica::step(bool has_work) {
  drafter_.begin_step();
  sched::ScheduledStep step = has_work ? scheduler_.schedule() : sched::ScheduledStep();
  cut_tiles(step);
  const auto await_masks = [&] {
    collect_until(0);
    return write_deferred_masks(step);
  };
  auto ticket = scheduling_.leave_out(
      [&] { return pipeline_.submit(step.plan, processor_for(step), await_masks); });
  const bool is_awaited = config_.limits.stages > 1 && !step.processor_owners.empty();
  in_flight_.push_back({std::move(step), std::move(ticket)});
  collect_until(is_awaited ? 0 : config_.limits.steps_in_flight() - 1);
}

void Replica::collect_until(size_t steps_in_flight) {
  for (; in_flight_.size() > steps_in_flight; in_flight_.pop_front()) {
    StepInFlight& oldest = in_flight_.front();
    const auto collect = [&] {
      return pipeline_.collect(std::move(oldest.ticket), processor_for(oldest.step));
    };
    commit_all(oldest.step, scheduling_.leave_out(collect));
    draft_after(oldest.step);
    ++unreported_steps_;
    for (const RequestId id : oldest.delivered) requests_.erase(id);
  }
}

void Replica::draft_after(const sched::ScheduledStep& step) {
  std::optional<Stopwatch::Pause> runs_model;
  if (config_.drafting.method == SpeculativeMethod::kMtp) runs_model.emplace(scheduling_);
  drafter_.end_step(step, status_);
}

void Replica::cut_tiles(sched::ScheduledStep& step) {
  for (size_t i = 0; i < step.tile_owners.size(); ++i) {
    const auto [request, tile] = step.tile_owners[i];
    step.plan.tiles[i].pixels =
        tile_cutter_.cut(*config_.image_processor, requests_.at(request).images(), tile);
  }
}

void Replica::commit_all(const sched::ScheduledStep& step, const Samples& samples) {
  routes_.add(step.plan, samples.routes);
  auto result = samples.results.begin();
  std::span<const TokenLogprob> logprobs = samples.logprobs;
  const sched::Sequence* done = nullptr;  // Skip its other rows, which assumed a wrong draft.
  const auto commit_rows = [&](std::span<const SampleRow> rows,
                               std::span<sched::Sequence* const> owners) {
    for (size_t i = 0; i < rows.size(); ++i, ++result) {
      if (owners[i] != done && !commit(step.plan, *owners[i], rows[i], *result, logprobs))
        done = owners[i];
      logprobs = logprobs.subspan(rows[i].logprobs_room());
    }
  };
  commit_rows(step.plan.samples, step.owners);
  commit_rows(step.plan.processor_samples, step.processor_owners);
}

ProcessLogits Replica::processor_for(const sched::ScheduledStep& step) {
  return [this, &step](size_t first, const TensorView& logits) {
    process_logits(std::span(step.processor_owners).subspan(first, logits.shape[0]), logits);
  };
}

// Consecutive rows that have the same processor go to it in one call.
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

// Returns whether the sequence's next row in this step, if it has one, is still valid.
bool Replica::commit(const sched::StepPlan& plan, sched::Sequence& sequence, const SampleRow& row,
                     const SampleResult& result, std::span<const TokenLogprob> logprobs) {
  ActiveRequest& request = requests_.at(sequence.request);
  // It has failed earlier in this step, or the step was queued before it was known to have ended.
  if (request.has_ended(sequence)) return false;
  const int unfinished = request.unfinished();
  if (result.token == kNoToken) {
    execute(
        Abort{sequence.request,
              sequence.sampling.dead_end().value_or(
                  "no token can be drawn: the logits hold NaN or infinity, or all are masked")});
    return false;
  }
  const auto listed = logprobs.first(row.listed_tokens);
  const auto top = logprobs.subspan(row.listed_tokens, result.top_logprobs);
  PositionLogprobs position{
      result.logprob, result.rank, {top.begin(), top.end()}, {listed.begin(), listed.end()}};
  if (row.scored != kNoToken) {
    request.add_prompt_logprobs(std::move(position));
    return true;
  }

  if (const auto [begin, end] = request.missing_routes(sequence); begin < end)
    request.add_routes(sequence, routes_.read(plan, row.source_row, begin, end));
  if (request.may_generate()) ++generated_tokens_;
  const bool has_ended =
      request.add_token(sequence, result, std::move(position), status_.weight_version);
  if (!has_ended) scheduler_.note_token(sequence);
  const bool was_drafted = scheduler_.check_draft(sequence);
  if (has_ended) scheduler_.finish(sequence);
  ended_samples_ += unfinished - request.unfinished();
  if (changed_.empty() || changed_.back() != sequence.request) changed_.push_back(sequence.request);
  return was_drafted && !has_ended;
}

// The steps in flight may still refer to it.
void Replica::drop(RequestId id) {
  if (!in_flight_.empty()) return in_flight_.back().delivered.push_back(id);
  requests_.erase(id);
}

void Replica::report(int most_unreported_steps) {
  Report report{.replica = config_.index,
                .ended_samples = ended_samples_,
                .handovers = std::exchange(handovers_, {})};
  for (const RequestId id : std::exchange(changed_, {})) {
    const auto found = requests_.find(id);
    if (found == requests_.end()) continue;
    if (auto output = found->second.take_output(status_.weight_version))
      report.outputs.push_back(std::move(*output));
    if (found->second.unfinished() == 0) drop(id);
  }

  const sched::Scheduler::Counters& counters = scheduler_.counters();
  const bool has_more_room =
      std::exchange(reported_ended_samples_, ended_samples_) != ended_samples_;
  const bool is_due = unreported_steps_ > most_unreported_steps || report.handovers;
  if (report.outputs.empty() && !has_more_room && !is_due) return;
  unreported_steps_ = 0;
  const auto pool = [&](CacheKind kind) -> auto& { return scheduler_.cache().pool(kind); };
  report.stats = {
      .steps = counters.steps,
      .prompt_tokens = prompt_tokens_,
      .generated_tokens = generated_tokens_,
      .computed_tokens = counters.computed_tokens,
      .cached_tokens = counters.cached_tokens,
      .prefill_chunks = counters.prefill_chunks,
      .preemptions = counters.preemptions,
      .moved_samples = moved_samples_,
      .running_samples = scheduler_.running(),
      .kv_tokens_in_use = int64_t{pool(CacheKind::kFull).in_use()} * kBlockTokens,
      .peak_kv_tokens = int64_t{pool(CacheKind::kFull).peak_in_use()} * kBlockTokens,
      .window_tokens_in_use = int64_t{pool(CacheKind::kWindow).in_use()} * kBlockTokens,
      .peak_window_tokens = int64_t{pool(CacheKind::kWindow).peak_in_use()} * kBlockTokens,
      .peak_recurrent_states = pool(CacheKind::kState).peak_in_use(),
      .accepted_drafts = counters.accepted_drafts,
      .rejected_drafts = counters.rejected_drafts,
      .encoded_tiles = counters.encoded_tiles,
      .scheduling_seconds = scheduling_.seconds()};
  config_.add_rank_stats(report.stats);
  config_.report(std::move(report));
}

}  // namespace lockstep::worker
