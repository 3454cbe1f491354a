#include "server/http/exchange.h"

#include <algorithm>
#include <future>

namespace lockstep::server {
namespace {

// Each piece has to come within the timeout, so this also sets the least speed of a client.
constexpr size_t kPieceBytes = 64 << 10;
// Larger, since each piece of an upload costs two changes of thread.
constexpr size_t kBlockingPieceBytes = 1 << 20;

std::exception_ptr too_large(int64_t limit) {
  return std::make_exception_ptr(
      HttpError(Status::kContentTooLarge,
                "the body is larger than the limit of {} bytes (--max-body-bytes)", limit));
}

}  // namespace

struct Exchange::Body {
  int64_t limit = 0;
  std::function<void(std::string, const std::exception_ptr&)> done;
  std::string bytes;
};

Exchange::Exchange(Transport& transport, RequestHead head, std::string peer)
    : transport_(&transport), head_(std::move(head)), peer_(std::move(peer)) {}

void Exchange::read(std::span<std::byte> buffer, OnRead done) {
  if (transport_ != nullptr) return transport_->read(buffer, std::move(done));
  done(0, std::make_exception_ptr(HttpError(Status::kClientLeft, "the client has left")));
}

void Exchange::read_body(int64_t limit,
                         std::function<void(std::string, const std::exception_ptr&)> done) {
  if (std::cmp_greater(head_.content_length.value_or(0), limit)) return done("", too_large(limit));
  read_more(std::make_shared<Body>(Body{limit, std::move(done)}));
}

void Exchange::read_more(const std::shared_ptr<Body>& body) {
  const size_t size = body->bytes.size();
  const size_t expected = head_.content_length ? *head_.content_length - size : kPieceBytes;
  body->bytes.resize(size + std::min(expected, kPieceBytes));
  const auto on_read = [self = shared_from_this(), body, size](size_t count,
                                                               const std::exception_ptr& error) {
    body->bytes.resize(size + count);
    if (std::ssize(body->bytes) > body->limit) return body->done("", too_large(body->limit));
    if (error || count == 0) return body->done(std::move(body->bytes), error);
    self->read_more(body);
  };
  read(std::as_writable_bytes(std::span(body->bytes).subspan(size)), on_read);
}

size_t Exchange::read_blocking(EventLoop& loop, std::span<std::byte> buffer) {
  if (head_.content_length == blocking_bytes_) return 0;  // Even if the client has left since.
  const auto result = std::make_shared<std::promise<size_t>>();
  std::future<size_t> future = result->get_future();
  const auto on_read = [result](size_t count, const std::exception_ptr& error) {
    if (error) return result->set_exception(error);
    result->set_value(count);
  };
  loop.post([this, on_read, piece = buffer.first(std::min(buffer.size(), kBlockingPieceBytes))] {
    read(piece, on_read);
  });
  const size_t count = future.get();
  blocking_bytes_ += count;
  return count;
}

void Exchange::reply(Reply reply) {
  if (transport_ == nullptr) return;
  outcome_ = reply.status;
  transport_->send(std::move(reply), /*is_stream=*/false);
}

void Exchange::begin_stream(std::string content_type) {
  if (transport_ == nullptr) return;
  transport_->send({.content_type = std::move(content_type)}, /*is_stream=*/true);
}

void Exchange::write(std::string_view piece) {
  if (transport_ != nullptr && !piece.empty()) transport_->send_piece(piece);
}

void Exchange::end_stream(Status outcome) {
  if (transport_ == nullptr) return;
  outcome_ = outcome;
  transport_->send_piece("");
}

void Exchange::on_end(Task task) {
  if (is_over_) return task();
  on_end_.push_back(std::move(task));
}

void Exchange::end(bool was_delivered) {
  transport_ = nullptr;
  is_over_ = true;
  if (!was_delivered) outcome_ = Status::kClientLeft;
  const std::vector<Task> tasks = std::exchange(on_end_, {});
  for (auto task = tasks.rbegin(); task != tasks.rend(); ++task) (*task)();
}

}  // namespace lockstep::server
