#include "server/generation.h"

#include <algorithm>

#include "server/replies/errors.h"
#include "server/router.h"

namespace lockstep::server {
namespace {

// Long enough to hide most weight updates from clients, and short enough to tell them of the rest.
constexpr std::chrono::seconds kPauseWait{5};

std::exception_ptr failure_of(const RequestOutput& output) {
  if (output.status == RequestStatus::kEngineFailed)
    return std::make_exception_ptr(EngineError(output.error));
  if (output.status == RequestStatus::kFailed)
    return std::make_exception_ptr(NotServing(output.error));
  return nullptr;
}

}  // namespace

Generation::Generation(Services& services, ExchangePtr exchange, Order order, Task on_finished)
    : services_(services),
      exchange_(std::move(exchange)),
      order_(std::move(order)),
      on_finished_(std::move(on_finished)),
      progress_(order_.job.queries().size()) {
  for (size_t i = 0; i < progress_.size(); ++i) progress_[i].unsent.query = i;
}

void Generation::start() {
  submit();
  exchange_->on_end([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->on_exchange_end();
  });
}

void Generation::submit() {
  stage_ = Stage::kSubmitting;
  const auto was_let_in = std::make_shared<bool>();
  services_.workers.run(
      [this, was_let_in] {
        *was_let_in = services_.gate.unless_closed([this] { submit_on_worker(); });
      },
      [self = shared_from_this(), was_let_in](const std::exception_ptr& error) {
        self->on_submitted(*was_let_in, error);
      });
}

// Always as a stream, for the time to the first token.
void Generation::submit_on_worker() {
  for (Query& query : order_.job.queries()) {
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

void Generation::on_submitted(bool was_let_in, const std::exception_ptr& error) {
  if (!was_let_in && !error) {
    stage_ = Stage::kPaused;
    if (!pause_deadline_) pause_deadline_ = Deadline::after(kPauseWait);
    return;
  }
  stage_ = Stage::kRunning;
  if (error) error_ = error;
  for (size_t i = 0; i < ids_.size(); ++i) {
    if (error_ || progress_[i].is_aborted) services_.engine.abort(ids_[i]);
  }
  if (order_.job.stream && !error_) {
    is_streaming_ = true;
    exchange_->begin_stream("text/event-stream");
    for (Progress& progress : progress_) send_news(progress);
  }
  advance();
}

void Generation::check_pause() {
  if (stage_ != Stage::kPaused) return;
  const bool is_wanted = !exchange_->is_over();
  if (is_wanted && !services_.gate.is_closed()) return submit();
  if (is_wanted && !pause_deadline_->passed()) return;
  on_submitted(false, std::make_exception_ptr(HttpError(
                          Status::kUnavailable, "the engine is paused until POST /resume")));
}

int Generation::abort(const std::optional<std::string>& id) {
  int aborted = 0;
  for (size_t i = 0; i < progress_.size(); ++i) {
    if (progress_[i].has_ended || (id && *id != order_.job.queries()[i].id)) continue;
    ++aborted;
    const bool is_new = !std::exchange(progress_[i].is_aborted, true);
    if (is_new && stage_ == Stage::kRunning && i < ids_.size()) services_.engine.abort(ids_[i]);
  }
  return aborted;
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
  if (const std::exception_ptr failure = failure_of(output); failure && !error_) {
    error_ = failure;
    abort(std::nullopt);
  }
  progress.unsent.output.append(std::move(output));
  // A slow client gets fewer and larger pieces.
  if (is_streaming_ && (progress.has_ended || !exchange_->is_backed_up())) send_news(progress);
  advance();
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
  const double before = std::exchange(progress.unsent.seconds, now);
  if (output.status == RequestStatus::kFinished) metrics.request_latency.observe(now);
  if (tokens == 0) return;
  if (std::exchange(progress.has_begun, true)) {
    metrics.inter_token_latency.observe(now - before);
  } else {
    metrics.time_to_first_token.observe(now);
  }
}

void Generation::send_news(Progress& progress) {
  if (error_ || exchange_->is_over()) return;
  News& unsent = progress.unsent;
  send_events(
      order_.format->events({unsent.query, std::exchange(unsent.output, {}), unsent.seconds}));
}

void Generation::send_events(const std::vector<std::string>& events) {
  std::string text;
  for (const std::string& event : events) text += "data: " + event + "\n\n";
  exchange_->write(text);
}

void Generation::advance() {
  if (stage_ != Stage::kRunning || ended_ < ids_.size()) return;
  stage_ = Stage::kFinished;
  note_usage();
  if (!exchange_->is_over()) conclude();
  on_finished_();
}

void Generation::conclude() {
  if (!is_streaming_) return error_ ? exchange_->reply(error_reply(error_)) : reply_whole();
  const Reply failure = error_ ? error_reply(error_) : Reply();
  send_events(error_ ? std::vector{failure.body} : order_.format->last_events(usage_));
  send_events({"[DONE]"});
  exchange_->end_stream(failure.status);
}

void Generation::reply_whole() {
  std::vector<News> all;
  all.reserve(progress_.size());
  for (Progress& progress : progress_) all.push_back(std::move(progress.unsent));
  reply_from(services_.workers, exchange_,
             [format = order_.format, news = std::move(all), usage = usage_]() mutable {
               return format->whole(std::move(news), usage);
             });
}

void Generation::note_usage() {
  exchange_->log_note = fmt::format(
      " samples={} prompt_tokens={} completion_tokens={} weight_version={}", order_.job.samples(),
      usage_.prompt_tokens, usage_.completion_tokens, usage_.weight_version);
}

}  // namespace lockstep::server
