#include "server/http/memory_budget.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "protocol/requests/http_error.h"

namespace lockstep::server {

int64_t MemoryBudget::waiting() const {
  int64_t count = 0;
  for (const Queue& queue : queues_) count += std::ssize(queue.accounts);
  return count;
}

void MemoryBudget::tick() {
  if (used_ > limit_) evict_largest();
  settle_soon();
}

// Small requests pass large ones, so that a few large bodies cannot hold up everybody.
bool MemoryBudget::admits(Claimant claimant, int64_t bytes) {
  if (used_ + bytes > ceiling()) return false;
  if (claimant == Claimant::kUnderWay) return true;
  const int64_t admitted =
      used_ - queue_of(Claimant::kSmallNewcomer).held - queue_of(Claimant::kLargeNewcomer).held;
  if (claimant == Claimant::kSmallNewcomer) return admitted <= limit_ - limit_ / 4;
  return admitted <= limit_ / 2 && queue_of(Claimant::kUnderWay).accounts.empty();
}

// Not at once, since a lease may end anywhere.
void MemoryBudget::settle_soon() {
  if (waiting() == 0 || std::exchange(is_settling_soon_, true)) return;
  post_([this] {
    is_settling_soon_ = false;
    while (Account* account = next_to_grant()) account->grant();
    while (Account* victim = deadlock_victim())
      victim->refuse(refusal(victim->bytes_ + victim->wait_->bytes));
  });
}

Account* MemoryBudget::next_to_grant() {
  const auto fits = [this](const Account* account) {
    return admits(account->wait_->claimant, account->wait_->bytes);
  };
  const std::list<Account*>& under_way = queue_of(Claimant::kUnderWay).accounts;
  if (const auto found = std::ranges::find_if(under_way, fits); found != under_way.end())
    return *found;
  for (const Claimant claimant : {Claimant::kSmallNewcomer, Claimant::kLargeNewcomer}) {
    const std::list<Account*>& newcomers = queue_of(claimant).accounts;
    if (!newcomers.empty() && fits(newcomers.front())) return newcomers.front();
  }
  return nullptr;
}

// Running requests give their memory back in time, but waiting ones keep what they have. If those
// alone leave no room for the first queue, that is a deadlock, so refuse the one that came last.
Account* MemoryBudget::deadlock_victim() {
  const auto has_waiters = [](const Queue& queue) { return !queue.accounts.empty(); };
  const auto first = std::ranges::find_if(queues_, has_waiters);
  if (first == queues_.end()) return nullptr;
  int64_t room = ceiling();
  for (const Queue& queue : queues_) room -= queue.held;
  const auto would_fit = [room](const Account* account) { return account->wait_->bytes <= room; };
  const std::list<Account*>& waiters = first->accounts;
  const bool is_under_way = first == queues_.begin();
  if (is_under_way ? std::ranges::any_of(waiters, would_fit) : would_fit(waiters.front()))
    return nullptr;
  const Account& oldest = *waiters.front();
  if (waiters.size() > 1 || oldest.wait_->bytes > oldest.reservable_bytes()) return waiters.back();
  return std::find_if(queues_.rbegin(), queues_.rend(), has_waiters)->accounts.back();
}

// Evict the largest account, so that few have to go, and never a health check or a control call. If
// it is slow to free its memory, it is still the largest at the next tick, so no second one is
// evicted.
void MemoryBudget::evict_largest() {
  std::vector<std::pair<int64_t, std::shared_ptr<Account>>> by_size;
  by_size.reserve(accounts_.size());
  for (Account* account : accounts_)
    by_size.emplace_back(account->bytes_, account->shared_from_this());
  std::ranges::sort(by_size, std::greater<>());
  int64_t excess = used_ - limit_;
  for (const auto& [bytes, account] : by_size) {
    if (excess <= 0) break;
    excess -= bytes;
    const std::exception_ptr cause = refusal(bytes);
    account->wait_ ? account->refuse(cause) : account->evict_(cause);
  }
}

std::exception_ptr MemoryBudget::refusal(int64_t needed) const {
  if (needed <= ceiling()) {
    return std::make_exception_ptr(protocol::HttpError(
        protocol::Status::kTooManyRequests,
        "the requests under way need more than the {} MiB that the server has for its clients, and "
        "this one had to make room (--client-memory-bytes)",
        limit_ >> 20));
  }
  return std::make_exception_ptr(protocol::HttpError(
      protocol::Status::kContentTooLarge,
      "the request needs at least {} MiB of memory, and one may take 7/8 of the {} MiB that the "
      "server has for its clients; split it, or raise --client-memory-bytes",
      needed >> 20, limit_ >> 20));
}

Account::Account(MemoryBudget& budget, Evict evict) : budget_(budget), evict_(std::move(evict)) {
  budget_.accounts_.insert(this);
}

LeasePtr Account::take(int64_t bytes) {
  LeasePtr lease = std::make_shared<Lease>(shared_from_this());
  lease->resize(bytes);
  return lease;
}

void Account::reserve(int64_t bytes, Claimant claimant, OnLease done) {
  check_invariant(!wait_, "an account waits for one lease at a time");
  if (bytes > reservable_bytes()) return done(nullptr, budget_.refusal(bytes_ + bytes));
  MemoryBudget::Queue& queue = budget_.queue_of(claimant);
  const bool may_go_first = claimant == Claimant::kUnderWay || queue.accounts.empty();
  if (may_go_first && budget_.admits(claimant, bytes)) return done(take(bytes), nullptr);
  wait_ = {bytes, claimant, std::move(done), queue.accounts.insert(queue.accounts.end(), this)};
  queue.held += bytes_;
  budget_.settle_soon();
}

void Account::refuse(const std::exception_ptr& error) {
  budget_.settle_soon();
  leave_queue().done(nullptr, error);
}

void Account::add(int64_t bytes) {
  bytes_ += bytes;
  budget_.used_ += bytes;
  if (wait_) budget_.queue_of(wait_->claimant).held += bytes;
  if (bytes < 0) budget_.settle_soon();
}

Account::Wait Account::leave_queue() {
  Wait wait = std::move(*wait_);
  wait_.reset();
  MemoryBudget::Queue& queue = budget_.queue_of(wait.claimant);
  queue.accounts.erase(wait.place);
  queue.held -= bytes_;
  return wait;
}

void Account::grant() {
  const Wait wait = leave_queue();
  wait.done(take(wait.bytes), nullptr);
}

void Lease::resize(int64_t bytes) { account_->add(bytes - std::exchange(bytes_, bytes)); }

}  // namespace lockstep::server
