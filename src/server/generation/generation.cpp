#include "server/generation/generation.h"

#include <algorithm>

#include "server/generation/footprint.h"

namespace lockstep::server {
namespace {

// What the engine gives for a request that is aborted before its first step.
RequestOutput aborted_output(const Request& request, int64_t weight_version) {
  RequestOutput output{.status = RequestStatus::kFinished,
                       .prompt_token_ids = std::get<std::vector<TokenId>>(request.prompt)};
  for (int index = 0; index < request.params.n; ++index) {
    output.outputs.push_back(
        {.index = index, .finish_reason = FinishReason::kAbort, .weight_version = weight_version});
  }
  return output;
}

std::exception_ptr failure_of(const RequestOutput& output) {
  if (output.status == RequestStatus::kEngineFailed)
    return std::make_exception_ptr(EngineError(output.error));
  if (output.status == RequestStatus::kFailed)
    return std::make_exception_ptr(NotServing(output.error));
  return nullptr;
}

}  // namespace

Generation::Generation(Services& services, ExchangePtr exchange, ParsedRequest request,
                       Task on_finished)
    : services_(services),
      exchange_(std::move(exchange)),
      request_(std::move(request)),
      on_finished_(std::move(on_finished)),
      writer_(std::make_shared<ReplyWriter>(services.printers, exchange_,
                                            std::move(request_.format), request_.job.stream)),
      memory_(exchange_->take(request_.job.bytes())),
      progress_(request_.job.queries().size()) {}

void Generation::start() {
  exchange_->on_end([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->on_exchange_end();
  });
  exchange_->on_evicted([weak = std::weak_ptr(writer_)](const std::exception_ptr& cause) {
    if (const auto writer = weak.lock()) writer->fail(cause);
  });
  // Once the body and its parsed form have given their memory back.
  services_.loop.post([self = shared_from_this()] { self->reserve_and_submit(); });
}

void Generation::reserve_and_submit() {
  stage_ = Stage::kSubmitting;
  exchange_->reserve(request_.bytes_to_run + request_.bytes_to_submit,
                     [self = shared_from_this()](const LeasePtr& memory, const auto& error) {
                       error ? self->on_submitted(error) : self->submit(memory);
                     });
}

void Generation::submit(const LeasePtr& memory) {
  const auto was_let_in = std::make_shared<bool>();
  const bool has_grammar = std::ranges::any_of(request_.job.queries(), [](const auto& query) {
    return query.request.params.structured_outputs.is_set();
  });
  WorkerPool& pool = has_grammar ? services_.compilers : services_.workers;
  pool.run(
      [this, was_let_in] {
        *was_let_in = services_.gate.unless_closed([this] { submit_on_worker(); });
      },
      [self = shared_from_this(), was_let_in, memory](const std::exception_ptr& error) {
        memory->resize(0);
        *was_let_in || error ? self->on_submitted(error) : self->wait_for_resume();
      });
}

// Always as a stream, for the time to the first token.
void Generation::submit_on_worker() {
  for (protocol::Query& query : request_.job.queries()) {
    query.request.stream = true;
    const auto pass_on = [&loop = services_.loop, weak = weak_from_this(),
                          index = ids_.size()](RequestOutput output) {
      loop.post([weak, index, piece = std::move(output)]() mutable {
        if (const auto self = weak.lock()) self->on_output(index, std::move(piece));
      });
    };
    ids_.push_back(services_.engine.submit(std::move(query.request), pass_on));
  }
}

void Generation::on_submitted(const std::exception_ptr& error) {
  if (error) fail(error);
  stage_ = Stage::kRunning;
  memory_->grow(request_.bytes_to_run);
  for (size_t i = 0; i < ids_.size(); ++i) {
    if (progress_[i].is_aborted) services_.engine.abort(ids_[i]);
  }
  writer_->start(request_.job.samples());
  finish_if_ended();
}

void Generation::wait_for_resume() {
  stage_ = Stage::kPaused;
  const std::chrono::duration<double> limit(services_.options.trainer_timeout);
  if (!pause_deadline_) pause_deadline_ = Deadline::after(limit);
}

void Generation::tick() {
  if (stage_ != Stage::kPaused) return;
  const auto refuse = [this](const HttpError& error) {
    on_submitted(std::make_exception_ptr(error));
  };
  if (std::ranges::all_of(progress_, &Progress::is_aborted)) {
    if (request_.may_end_unsubmitted) return end_unsubmitted();
    return refuse({Status::kGone, "the request was aborted while it waited for a pause to end"});
  }
  if (!services_.gate.is_closed()) return reserve_and_submit();
  if (!pause_deadline_->passed()) return;
  refuse(
      {Status::kUnavailable,
       "the engine is paused until POST /resume, which did not come in time (--trainer-timeout)"});
}

void Generation::end_unsubmitted() {
  stage_ = Stage::kSubmitting;
  const std::vector<protocol::Query>& queries = request_.job.queries();
  for (size_t i = 0; i < queries.size(); ++i)
    on_output(i, aborted_output(queries[i].request, services_.engine.weight_version()));
  on_submitted(nullptr);
}

int Generation::abort(const std::optional<std::string>& id) {
  int aborted = 0;
  for (size_t i = 0; i < progress_.size(); ++i) {
    if (progress_[i].has_ended || (id && !request_.job.queries()[i].is_named(*id))) continue;
    ++aborted;
    const bool is_new = !std::exchange(progress_[i].is_aborted, true);
    if (is_new && stage_ == Stage::kRunning && i < ids_.size()) services_.engine.abort(ids_[i]);
  }
  return aborted;
}

void Generation::fail(const std::exception_ptr& error) {
  writer_->fail(error);
  abort(std::nullopt);
}

void Generation::on_exchange_end() {
  note_usage();
  abort(std::nullopt);
}

void Generation::on_output(size_t query, RequestOutput output) {
  Progress& progress = progress_[query];
  measure(progress, output);
  progress.has_ended = output.status != RequestStatus::kRunning;
  if (progress.has_ended) ++ended_;
  count_engine_memory(progress, output);
  if (const std::exception_ptr failure = failure_of(output)) fail(failure);
  writer_->add({query, std::move(output), progress.seconds});
  finish_if_ended();
}

void Generation::count_engine_memory(Progress& progress, const RequestOutput& output) {
  progress.prompt_tokens += std::ssize(output.prompt_token_ids);
  int64_t bytes = 0;
  for (const CompletionOutput& sample : output.outputs)
    bytes += footprint::in_engine(sample, progress.prompt_tokens);
  memory_->grow(progress.has_ended ? -progress.engine_bytes : bytes);
  progress.engine_bytes += bytes;
}

void Generation::measure(Progress& progress, const RequestOutput& output) {
  usage_.prompt_tokens += std::ssize(output.prompt_token_ids);
  usage_.cached_tokens += output.num_cached_tokens;
  int64_t tokens = 0;
  for (const CompletionOutput& sample : output.outputs) {
    tokens += std::ssize(sample.token_ids);
    usage_.weight_version = std::max(usage_.weight_version, sample.weight_version);
  }
  usage_.completion_tokens += tokens;

  Metrics& metrics = services_.metrics;
  const double now = exchange_->seconds();
  const double before = std::exchange(progress.seconds, now);
  if (output.status == RequestStatus::kFinished) metrics.request_latency.observe(now);
  if (tokens == 0) return;
  if (std::exchange(progress.has_begun, true)) {
    metrics.inter_token_latency.observe(now - before);
  } else {
    metrics.time_to_first_token.observe(now);
  }
}

void Generation::finish_if_ended() {
  if (stage_ != Stage::kRunning || ended_ < ids_.size()) return;
  stage_ = Stage::kFinished;
  note_usage();
  writer_->finish(usage_);
  on_finished_();
}

void Generation::note_usage() {
  exchange_->log_note = fmt::format(
      " samples={} prompt_tokens={} completion_tokens={} weight_version={}", request_.job.samples(),
      usage_.prompt_tokens, usage_.completion_tokens, usage_.weight_version);
}

}  // namespace lockstep::server
