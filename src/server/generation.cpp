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

std::string event_stream(const std::vector<std::string>& events) {
  std::string text;
  for (const std::string& event : events) text += "data: " + event + "\n\n";
  return text;
}

}  // namespace

Generation::Generation(Services& services, ExchangePtr exchange, Order order, Task on_finished)
    : services_(services),
      exchange_(std::move(exchange)),
      order_(std::move(order)),
      on_finished_(std::move(on_finished)),
      progress_(order_.job.queries().size()) {}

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
  }
  advance();
}

void Generation::tick() { stage_ == Stage::kPaused ? check_pause() : advance(); }

void Generation::check_pause() {
  const auto refuse = [this](const HttpError& error) {
    on_submitted(false, std::make_exception_ptr(error));
  };
  if (std::ranges::all_of(progress_, &Progress::is_aborted))
    return refuse({Status::kGone, "the request was aborted while it waited for a pause to end"});
  if (!services_.gate.is_closed()) return submit();
  if (pause_deadline_->passed())
    refuse({Status::kConflict, "the engine is paused until POST /resume"});
}

int Generation::abort(const std::optional<std::string>& id) {
  int aborted = 0;
  for (size_t i = 0; i < progress_.size(); ++i) {
    if (progress_[i].has_ended || (id && !order_.job.queries()[i].is_named(*id))) continue;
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
  note_failure(failure_of(output));
  progress.unsent.output.append(std::move(output));
  changed_.insert(query);
  advance();
}

void Generation::note_failure(const std::exception_ptr& failure) {
  if (!failure || error_) return;
  error_ = failure;
  abort(std::nullopt);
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

std::vector<News> Generation::take_news() {
  std::vector<News> all;
  for (const size_t query : std::exchange(changed_, {})) {
    News& unsent = progress_[query].unsent;
    all.push_back({query, std::exchange(unsent.output, {}), unsent.seconds});
  }
  return all;
}

void Generation::send_news() {
  is_printing_ = true;
  const auto text = std::make_shared<std::string>();
  services_.printers.run(
      [text, format = order_.format, all = take_news()]() mutable {
        for (News& news : all) *text += event_stream(format->events(std::move(news)));
      },
      [text, self = shared_from_this()](const std::exception_ptr& error) {
        self->is_printing_ = false;
        self->exchange_->write(*text);
        self->note_failure(error);
        self->advance();
      });
}

void Generation::advance() {
  if (stage_ != Stage::kRunning || is_printing_) return;
  const bool has_ended = ended_ == ids_.size();
  const bool has_news = is_streaming_ && !changed_.empty() && !error_ && !exchange_->is_over();
  // A slow client gets fewer and larger pieces.
  if (has_news && (has_ended || !exchange_->is_backed_up())) return send_news();
  if (!has_ended) return;
  stage_ = Stage::kFinished;
  note_usage();
  if (!exchange_->is_over()) conclude();
  on_finished_();
}

void Generation::conclude() {
  if (!is_streaming_) return error_ ? exchange_->reply(error_reply(error_)) : reply_whole();
  const Reply failure = error_ ? error_reply(error_) : Reply();
  const auto last = error_ ? std::vector{failure.body} : order_.format->last_events(usage_);
  exchange_->write(event_stream(last) + event_stream({"[DONE]"}));
  exchange_->end_stream(failure.status);
}

void Generation::reply_whole() {
  reply_from(services_.printers, exchange_,
             [format = order_.format, news = take_news(), usage = usage_]() mutable {
               return format->whole(std::move(news), usage);
             });
}

void Generation::note_usage() {
  exchange_->log_note = fmt::format(
      " samples={} prompt_tokens={} completion_tokens={} weight_version={}", order_.job.samples(),
      usage_.prompt_tokens, usage_.completion_tokens, usage_.weight_version);
}

}  // namespace lockstep::server
