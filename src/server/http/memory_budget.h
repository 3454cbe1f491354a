#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <unordered_set>

namespace lockstep::server {

class Account;
class Lease;

using LeasePtr = std::shared_ptr<Lease>;
/// Gets the memory, or else an HttpError.
using OnLease = std::function<void(LeasePtr, const std::exception_ptr& error)>;

/// Who asks for memory, in the order in which they get it.
enum class Claimant { kUnderWay, kSmallNewcomer, kLargeNewcomer };

/// Bounds the memory that the server holds for its clients. For the event loop's thread.
///
/// A request reserves memory before it reads or parses anything, and waits if there is none. New
/// requests leave room for those under way. The engine's outputs cannot wait, and reserving for all
/// of `max_tokens` would keep most requests out. So outputs are counted as they come, and past the
/// limit the connections that hold the most are evicted.
class MemoryBudget {
 public:
  /// `post` runs a task later, on the same thread.
  MemoryBudget(int64_t limit, std::function<void(std::function<void()>)> post)
      : limit_(limit), post_(std::move(post)) {}

  /// Several times a second.
  void tick();

  int64_t used() const { return used_; }
  int64_t waiting() const;
  /// If so, stalled clients should be disconnected.
  bool is_short() const { return used_ > limit_ || waiting() > 0; }
  /// The most that reservations may add up to. The rest is for what cannot wait.
  int64_t ceiling() const { return limit_ - limit_ / 8; }
  bool is_small(int64_t bytes) const { return bytes <= std::max<int64_t>(limit_ / 1024, 64 << 10); }

 private:
  friend class Account;

  struct Queue {
    std::list<Account*> accounts;
    int64_t held = 0;  // By those accounts.
  };

  Queue& queue_of(Claimant claimant) { return queues_[static_cast<size_t>(claimant)]; }
  bool admits(Claimant claimant, int64_t bytes);
  void settle_soon();
  Account* next_to_grant();
  Account* deadlock_victim();
  void evict_largest();
  std::exception_ptr refusal(int64_t needed) const;

  const int64_t limit_;
  const std::function<void(std::function<void()>)> post_;
  int64_t used_ = 0;
  std::unordered_set<Account*> accounts_;
  std::array<Queue, 3> queues_;
  bool is_settling_soon_ = false;
};

/// All that one connection holds. The budget must outlive it.
class Account : public std::enable_shared_from_this<Account> {
 public:
  /// It is asked to give up what it holds, and to tell its client the cause. That may be repeated.
  using Evict = std::function<void(const std::exception_ptr& cause)>;

  Account(MemoryBudget& budget, Evict evict);
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account() { budget_.accounts_.erase(this); }

  const MemoryBudget& budget() const { return budget_; }
  int64_t reservable_bytes() const { return budget_.ceiling() - bytes_; }
  /// At once, for memory that is in use already.
  LeasePtr take(int64_t bytes);
  /// Calls `done` once there is room, which may be at once. An account waits for one at a time.
  void reserve(int64_t bytes, Claimant claimant, OnLease done);
  bool is_waiting() const { return wait_.has_value(); }
  /// Ends that wait with this error.
  void refuse(const std::exception_ptr& error);

 private:
  friend class Lease;
  friend class MemoryBudget;

  struct Wait {
    int64_t bytes = 0;
    Claimant claimant = Claimant::kUnderWay;
    OnLease done;
    std::list<Account*>::iterator place;
  };

  void add(int64_t bytes);
  Wait leave_queue();
  void grant();

  MemoryBudget& budget_;
  const Evict evict_;
  int64_t bytes_ = 0;
  std::optional<Wait> wait_;
};

/// Bytes that count until it is destroyed.
class Lease {
 public:
  explicit Lease(std::shared_ptr<Account> account) : account_(std::move(account)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { resize(0); }

  /// It never waits.
  void resize(int64_t bytes);
  void grow(int64_t bytes) { resize(bytes_ + bytes); }

 private:
  const std::shared_ptr<Account> account_;
  int64_t bytes_ = 0;
};

}  // namespace lockstep::server
