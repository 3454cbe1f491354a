#include "server/http/request_body.h"

#include <algorithm>

namespace lockstep::server {
namespace {

// Each piece has to come within the timeout, so this also sets the least speed of a client.
constexpr size_t kPieceBytes = 64 << 10;
// The parser copies a string several times, and a value is a node in a vector that doubles.
constexpr int64_t kParsingBytesPerByte = 6;
constexpr int64_t kParsingBytesPerValue = 96;
// For what is made of the parsed body. Most requests need no more, and so are parsed once.
constexpr int64_t kAllowedBytesPerByte = 2;
constexpr int64_t kAllowedBytes = 16 << 10;

// At most. Those in strings count too, since a tool call's arguments are JSON in a string.
int64_t count_values(std::string_view text) {
  return std::ranges::count_if(text,
                               [](char c) { return c == ',' || c == ':' || c == '[' || c == '{'; });
}

class BodyReader : public std::enable_shared_from_this<BodyReader> {
 public:
  BodyReader(ExchangePtr exchange, int64_t limit, OnBody done)
      : exchange_(std::move(exchange)), limit_(limit), done_(std::move(done)) {}

  void start() {
    const std::optional<uint64_t> length = exchange_->head().content_length;
    if (std::cmp_greater(length.value_or(0), limit_)) return refuse_as_too_large();
    make_room(length.value_or(kPieceBytes));
  }

 private:
  void make_room(size_t bytes) {
    exchange_->reserve(static_cast<int64_t>(bytes),
                       [self = shared_from_this(), bytes](LeasePtr lease, const auto& error) {
                         if (error) return self->done_(nullptr, error);
                         self->body_->text.reserve(bytes);
                         self->body_->memory = {std::move(lease)};
                         self->room_ = bytes;
                         self->read_more();
                       });
  }

  void read_more() {
    std::string& text = body_->text;
    const size_t size = text.size();
    if (size == room_ && !exchange_->head().content_length) return make_room(2 * room_);
    text.resize(std::min(room_, size + kPieceBytes));
    exchange_->read(std::as_writable_bytes(std::span(text).subspan(size)),
                    std::bind_front(&BodyReader::on_read, shared_from_this(), size));
  }

  void on_read(size_t size, size_t count, const std::exception_ptr& error) {
    if (error) return done_(nullptr, error);
    body_->text.resize(size + count);
    values_ += count_values(std::string_view(body_->text).substr(size));
    if (std::ssize(body_->text) > limit_) return refuse_as_too_large();
    count == 0 ? make_room_to_parse() : read_more();
  }

  void make_room_to_parse() {
    const int64_t size = std::ssize(body_->text);
    const int64_t allowed = kAllowedBytes + size * kAllowedBytesPerByte;
    exchange_->allow_memory(allowed);
    exchange_->reserve(allowed + size * kParsingBytesPerByte + values_ * kParsingBytesPerValue,
                       [self = shared_from_this()](LeasePtr lease, const auto& error) {
                         self->body_->memory.push_back(std::move(lease));
                         self->done_(std::exchange(self->body_, nullptr), error);
                       });
  }

  void refuse_as_too_large() const {
    done_(nullptr,
          std::make_exception_ptr(HttpError(
              Status::kContentTooLarge,
              "the body is larger than the limit of {} bytes (--max-body-bytes)", limit_)));
  }

  const ExchangePtr exchange_;
  const int64_t limit_;
  const OnBody done_;
  BodyPtr body_ = std::make_shared<Body>();
  size_t room_ = 0;
  int64_t values_ = 0;
};

void run_with(const LeasePtr& memory, Executor& executor, const ExchangePtr& exchange,
              const Task& work, const Executor::Done& done) {
  const auto needed = std::make_shared<int64_t>(0);
  const auto attempt = [exchange, work, needed] {
    try {
      if (!exchange->is_over()) work();
    } catch (const MemoryShortfall& shortfall) {
      *needed = shortfall.needed;
    }
  };
  const auto retry = [=, &executor](int64_t bytes, const LeasePtr& more, const auto& error) {
    if (error) return done(error);
    exchange->allow_memory(bytes);
    run_with(more, executor, exchange, work, done);
  };
  executor.run(attempt, [=](const std::exception_ptr& error) {
    if (*needed == 0) return done(error);
    if (memory) memory->resize(0);
    // The work only knows how much it needed up to the point where it stopped. Doubling that keeps
    // the attempts few. It must not ask for the whole budget, which is free only on an idle server.
    const int64_t spare = (exchange->reservable_bytes() - *needed) / 2;
    const int64_t bytes = *needed + std::clamp<int64_t>(spare, 0, *needed);
    exchange->reserve(bytes, std::bind_front(retry, bytes));
  });
}

}  // namespace

void read_body(const ExchangePtr& exchange, int64_t limit, OnBody done) {
  std::make_shared<BodyReader>(exchange, limit, std::move(done))->start();
}

void run_within_budget(Executor& executor, const ExchangePtr& exchange, const Task& work,
                       const Executor::Done& done) {
  run_with(nullptr, executor, exchange, work, done);
}

}  // namespace lockstep::server
