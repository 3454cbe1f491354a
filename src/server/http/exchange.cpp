#include "server/http/exchange.h"

#include <algorithm>
#include <future>

#include "protocol/requests/limits.h"

namespace lockstep::server {
namespace {

// Each piece of an upload costs two changes of thread.
constexpr size_t kBlockingPieceBytes = 1 << 20;

std::exception_ptr client_has_left() {
  return std::make_exception_ptr(HttpError(Status::kClientLeft, "the client has left"));
}

}  // namespace

Exchange::Exchange(Transport& transport, std::shared_ptr<Account> account, RequestHead head,
                   std::string peer)
    : transport_(&transport),
      account_(std::move(account)),
      head_(std::move(head)),
      peer_(std::move(peer)) {}

void Exchange::reserve(int64_t bytes, OnLease done) {
  if (is_over_) return done(nullptr, client_has_left());
  const bool has_short_body =
      head_.content_length && *head_.content_length <= protocol::Limits::kHeadBytes;
  if (is_control_ && has_short_body) return done(take(bytes), nullptr);
  const Claimant newcomer =
      account_->budget().is_small(bytes) ? Claimant::kSmallNewcomer : Claimant::kLargeNewcomer;
  account_->reserve(bytes, std::exchange(is_newcomer_, false) ? newcomer : Claimant::kUnderWay,
                    std::move(done));
}

void Exchange::require_memory(int64_t bytes) const {
  if (bytes > allowed_bytes_) throw MemoryShortfall(bytes);
}

void Exchange::read(std::span<std::byte> buffer, OnRead done) {
  if (transport_ != nullptr) return transport_->read(buffer, std::move(done));
  done(0, client_has_left());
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

void Exchange::cut() {
  if (transport_ != nullptr) transport_->close();
}

void Exchange::when_writable(Task task) {
  if (transport_ == nullptr) return;
  on_writable_ = std::move(task);
  notify_writable();
}

void Exchange::notify_writable() {
  if (on_writable_ && !transport_->is_backed_up()) std::exchange(on_writable_, nullptr)();
}

void Exchange::evict(const std::exception_ptr& cause) const {
  if (on_evicted_) on_evicted_(cause);
}

void Exchange::on_end(Task task) {
  if (is_over_) return task();
  on_end_.push_back(std::move(task));
}

void Exchange::end(bool was_delivered) {
  transport_ = nullptr;
  is_over_ = true;
  if (!was_delivered) outcome_ = Status::kClientLeft;
  on_writable_ = nullptr;
  if (account_->is_waiting()) account_->refuse(client_has_left());
  const std::vector<Task> tasks = std::exchange(on_end_, {});
  for (auto task = tasks.rbegin(); task != tasks.rend(); ++task) (*task)();
}

}  // namespace lockstep::server
