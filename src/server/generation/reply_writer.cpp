#include "server/generation/reply_writer.h"

#include <algorithm>
#include <utility>

#include "server/generation/footprint.h"
#include "server/http/errors.h"

namespace lockstep::server {
namespace {

// A piece ends with the sample that takes it past this.
constexpr int64_t kReplyPieceBytes = 1 << 20;

std::string event_stream(const std::vector<std::string>& events,
                         const protocol::ReplyFormat* names = nullptr) {
  std::string text;
  for (const std::string& event : events) {
    const std::string_view name = names != nullptr ? names->name_of(event) : "";
    if (!name.empty()) text.append("event: ").append(name).append("\n");
    text += "data: " + event + "\n\n";
  }
  return text;
}

}  // namespace

ReplyWriter::ReplyWriter(WorkerPool& printers, ExchangePtr exchange,
                         std::shared_ptr<protocol::ReplyFormat> format, bool is_stream)
    : printers_(printers),
      exchange_(std::move(exchange)),
      format_(std::move(format)),
      is_stream_(is_stream),
      memory_(exchange_->take(format_->bytes())) {}

void ReplyWriter::start(int64_t samples) {
  if (has_ended_) return;
  memory_->grow(samples * footprint::kSample);
  if (!is_stream_) return;
  has_begun_ = true;
  exchange_->begin_stream("text/event-stream");
  advance();
}

void ReplyWriter::add(protocol::News news) {
  if (has_ended_ || exchange_->is_over()) return;
  memory_->grow(footprint::of_prompt(news.output));
  for (const CompletionOutput& sample : news.output.outputs) memory_->grow(footprint::of(sample));
  prompt_printing_bytes_[news.query] += footprint::to_print_prompt(news.output);
  protocol::News& unsent = unsent_[news.query];
  unsent.query = news.query;
  unsent.seconds = news.seconds;
  unsent.output.append(std::move(news.output));
  advance();
}

void ReplyWriter::finish(const protocol::Usage& usage) {
  usage_ = usage;
  advance();
}

void ReplyWriter::fail(const std::exception_ptr& error) {
  if (std::exchange(has_ended_, true)) return;
  if (!is_printing_) drop_outputs();
  Reply failure = error_reply(error);
  if (!has_begun_) return exchange_->reply(std::move(failure));
  if (!is_stream_) return exchange_->cut();  // Half of a JSON value has no place for an error.
  exchange_->write(event_stream({failure.body, "[DONE]"}));
  exchange_->end_stream(failure.status);
}

// A slow client gets fewer and larger events.
void ReplyWriter::advance() {
  const bool may_print = is_stream_ ? has_begun_ : usage_.has_value();
  if (!may_print || has_ended_ || is_waiting_ || is_printing_) return;
  if (unsent_.empty() && batch_.items.empty()) {
    if (usage_) send("", /*is_last=*/true);
    return;
  }
  is_waiting_ = true;
  exchange_->when_writable([self = shared_from_this()] {
    if (self->has_ended_) return;
    if (self->batch_.items.empty()) self->fill_batch();
    self->exchange_->reserve(self->bytes_for_next_piece(),
                             [self](const LeasePtr& memory, const std::exception_ptr& error) {
                               self->is_waiting_ = false;
                               error ? self->fail(error) : self->print_piece(memory);
                             });
  });
}

// A prompt goes with its first sample.
void ReplyWriter::fill_batch() {
  for (auto& [query, news] : std::exchange(unsent_, {})) {
    for (CompletionOutput& sample : std::exchange(news.output.outputs, {})) {
      Item& item = batch_.items.emplace_back();
      item.printing_bytes = printing_bytes(query, sample);
      item.news = {query, std::exchange(news.output, {}), news.seconds};
      item.news.output.outputs.push_back(std::move(sample));
    }
  }
}

int64_t ReplyWriter::printing_bytes(size_t query, const CompletionOutput& sample) {
  int64_t bytes = footprint::to_print(sample);
  if (is_stream_ && format_->repeats_samples())
    bytes = repeated_printing_bytes_[{query, sample.index}] += bytes;
  return footprint::kToPrintEnvelope + prompt_printing_bytes_[query] + bytes;
}

// The samples are printed one after the other, into a string that doubles.
int64_t ReplyWriter::bytes_for_next_piece() const {
  int64_t sum = 0;
  int64_t most = 0;
  for (const Item& item : batch_.items) {
    sum += item.printing_bytes;
    most = std::max(most, item.printing_bytes);
  }
  return std::min(sum, most + 2 * kReplyPieceBytes);
}

void ReplyWriter::print_piece(const LeasePtr& memory) {
  if (has_ended_) return;
  is_printing_ = true;
  printers_.run([this] { print_on_worker(); },
                [self = shared_from_this(), memory](const std::exception_ptr& error) {
                  memory->resize(0);
                  self->on_printed(error);
                });
}

void ReplyWriter::print_on_worker() {
  auto& [items, text, printed_bytes] = batch_;
  for (; !items.empty() && std::ssize(text) < kReplyPieceBytes; items.pop_front()) {
    protocol::News& news = items.front().news;
    printed_bytes += footprint::of(news.output.outputs.front());
    text += is_stream_ ? event_stream(format_->events(std::move(news)), format_.get())
                       : format_->whole_part(std::move(news), *usage_);
  }
}

void ReplyWriter::on_printed(const std::exception_ptr& error) {
  is_printing_ = false;
  if (has_ended_) return drop_outputs();
  if (error) return fail(error);
  const int64_t printed_bytes = std::exchange(batch_.printed_bytes, 0);
  if (!is_stream_ || !format_->repeats_samples()) memory_->grow(-printed_bytes);
  send(std::exchange(batch_.text, {}), usage_ && unsent_.empty() && batch_.items.empty());
  advance();
}

// A whole reply of one piece has a Content-Length.
void ReplyWriter::send(std::string text, bool is_last) {
  has_ended_ = is_last;
  if (is_last && is_stream_)
    text += event_stream(format_->last_events(*usage_)) + event_stream({"[DONE]"});
  if (is_last && !is_stream_) text += format_->whole_end();
  if (is_last && !has_begun_) return exchange_->reply({.body = std::move(text)});
  if (!std::exchange(has_begun_, true)) exchange_->begin_stream("application/json");
  exchange_->write(text);
  if (is_last) exchange_->end_stream(Status::kOk);
}

void ReplyWriter::drop_outputs() {
  unsent_.clear();
  batch_ = {};
  memory_->resize(0);
}

}  // namespace lockstep::server
