#include "engine/requests/dispatcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/os/log.h"
#include "fields/counters.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::engine {
namespace {

constexpr const char* kShutDown = "the engine has been shut down";

int64_t total_load(const EngineStats& stats) {
  return std::reduce(stats.experts.load_per_rank.begin(), stats.experts.load_per_rank.end());
}

double collective_seconds(const std::vector<OpTime>& times) {
  double seconds = 0;
  for (const OpTime& time : times) {
    if (time.op == OpRecord::kCollective) seconds += time.seconds;
  }
  return seconds;
}

}  // namespace

Dispatcher::Dispatcher(DriverPort& port, ReplicaRouter::Room room,
                       std::optional<sched::StepCosts> costs)
    : port_(port),
      router_(
          static_cast<int>(port.commands.size()), room,
          [&port](int replica, worker::Command command) {
            port.commands[replica].push(std::move(command));
          },
          costs),
      replica_stats_(port.commands.size(), port.first_stats) {}

RequestId Dispatcher::submit(worker::Submit request, OutputCallback on_output) {
  const Lock lock(mutex_);
  check_usable();
  if (port_.commands.empty())
    fail<InvalidArgument>("only the first process of this engine takes requests");
  if (!status_.can_serve()) throw NotServing(why_not_serving());
  if (!request.lora.empty() && !status_.adapters.contains(request.lora))
    throw InvalidArgument(worker::describe_unknown_adapter(request.lora, status_.adapters));
  const RequestId id = request.id = next_id_++;
  pending_.emplace(id, Pending{std::move(on_output), request.lora});
  router_.submit(std::move(request));
  return id;
}

void Dispatcher::abort(RequestId id) {
  const Lock lock(mutex_);
  abort_from(id, id + 1, "");
}

void Dispatcher::abort_from(RequestId first, RequestId end, const std::string& error,
                            const std::string& adapter) {
  if (end_) return;
  for (auto entry = pending_.lower_bound(first); entry != pending_.end() && entry->first < end;
       ++entry) {
    if (entry->second.is_concerned_by(adapter)) router_.abort({entry->first, error});
  }
}

// Or the next id, if no such request is pending.
RequestId Dispatcher::first_pending(RequestId from, const std::string& adapter) const {
  const auto found =
      std::find_if(pending_.lower_bound(from), pending_.end(),
                   [&](const auto& entry) { return entry.second.is_concerned_by(adapter); });
  return found != pending_.end() ? found->first : next_id_;
}

EngineStats Dispatcher::stats() const {
  const Lock lock(mutex_);
  EngineStats total{.requests_per_replica = router_.requests_per_replica()};
  for (const EngineStats& replica : replica_stats_) {
    fields::for_each_row(fields::kCounters, total,
                         [&](const auto& row, auto& sum) { sum += replica.*row.member; });
  }
  if (replica_stats_.empty()) return total;
  total.waiting_samples = router_.unfinished_samples() - total.running_samples;
  total.op_times = replica_stats_.front().op_times;
  total.collective_seconds = collective_seconds(total.op_times);
  // Each replica reports the load of all, so the latest report counts.
  total.experts = std::ranges::max_element(replica_stats_, {}, total_load)->experts;
  return total;
}

worker::Status Dispatcher::status() const {
  const Lock lock(mutex_);
  return status_;
}

std::shared_ptr<const worker::AdapterOrigin> Dispatcher::origin_of(
    const std::string& adapter) const {
  const Lock lock(mutex_);
  const auto found = status_.adapters.find(adapter);
  return found != status_.adapters.end() ? found->second.origin : nullptr;
}

void Dispatcher::check_health() const {
  const Lock lock(mutex_);
  if (end_) throw EngineError(*end_);
}

void Dispatcher::check_serving() const {
  const Lock lock(mutex_);
  check_usable();
  if (!status_.can_serve()) throw NotServing(why_not_serving());
}

void Dispatcher::check_usable() const {
  if (end_) throw EngineError(*end_);
  if (turn_owners_.contains(std::this_thread::get_id())) {
    fail<InvalidArgument>(
        "this thread has a weight update open, and would wait for itself; commit or abandon it "
        "first");
  }
}

std::string Dispatcher::why_not_serving() const {
  std::vector<std::string> causes;
  if (status_.is_asleep()) {
    const MemoryTags tags = status_.asleep;
    const char* asleep = tags.weights && tags.kv_cache ? "weights, kv_cache"
                         : tags.weights                ? "weights"
                                                       : "kv_cache";
    causes.push_back(fmt::format("the engine is asleep ({}) until wake_up()", asleep));
  }
  if (status_.is_paused) causes.emplace_back("the engine is paused until resume()");
  if (!status_.missing_weights.empty())
    causes.push_back("weights are missing, and an update must send them: " +
                     status_.missing_weights);
  if (!cause_of_loss_.empty()) causes.push_back("they were lost since " + cause_of_loss_);
  return fmt::to_string(fmt::join(causes, "; "));
}

void Dispatcher::begin_turn(const ControlOptions& options, const std::string& adapter) {
  check_not_delivering();
  Lock lock(mutex_);
  check_usable();
  wait(lock, options, [&] { return turn_owners_.empty(); });
  turn_owners_.insert(std::this_thread::get_id());
  first_held_ = next_id_;
  router_.hold_from(first_held_);

  if (options.running == RunningRequests::kAbort) abort_from(0, first_held_, "", adapter);
  // Requests that were kept through a sleep or a pause cannot finish yet.
  const bool cannot_end = options.running == RunningRequests::kFinish && !status_.can_serve();
  if (options.running == RunningRequests::kKeep || cannot_end) return;
  try {
    RequestId awaited = 0;  // So that no wakeup walks the other adapters' requests again.
    wait(lock, options, [&] {
      awaited = first_pending(awaited, adapter);
      return awaited >= first_held_;
    });
  } catch (...) {
    if (lock) lock.unlock();
    end_turn();
    throw;
  }
}

void Dispatcher::wait(Lock& lock, const ControlOptions& options,
                      const std::function<bool()>& is_ready) {
  while (!changed_.wait_for(lock, PeerWait::kPollInterval, [&] { return end_ || is_ready(); })) {
    lock.unlock();
    if (options.poll) options.poll();
    lock.lock();
  }
  if (end_) throw EngineError(*end_);
}

worker::Outcome Dispatcher::call(const worker::LocalCall& call) {
  Lock lock(mutex_);
  if (end_) throw EngineError(*end_);
  turn_owners_.insert(std::this_thread::get_id());
  port_.caller.calls.push(call);
  for (Mailbox<worker::Command>& commands : port_.commands) commands.push(call.control);
  lock.unlock();
  // Even in a failure this waits for the rank's thread, which may be reading the caller's tensors.
  std::optional<worker::Outcome> outcome;
  const std::exception_ptr interruption = port_.peer_wait.until([&] {
    outcome = port_.caller.outcomes.pop_within(PeerWait::kPollInterval);
    return outcome || port_.caller.outcomes.is_drained();
  });
  lock.lock();
  if (!outcome || interruption) {
    changed_.wait(lock, [&] { return end_.has_value(); });
    if (interruption) std::rethrow_exception(interruption);
    throw EngineError(*end_);
  }

  const bool had_weights = status_.missing_weights.empty();
  status_ = outcome->status;
  if (status_.missing_weights.empty()) cause_of_loss_.clear();
  // Those that are on no replica now would miss the removal if the name were soon loaded again.
  const auto* removal = std::get_if<worker::control::RemoveAdapter>(&call.control);
  if (removal != nullptr && !outcome->refusal)
    abort_from(0, first_held_, worker::describe_removed_adapter(removal->name), removal->name);
  if (!outcome->refusal) return *outcome;
  try {
    std::rethrow_exception(outcome->refusal);
  } catch (const Error& refusal) {
    if (!had_weights || status_.missing_weights.empty()) throw;
    cause_of_loss_ = refusal.what();
    // Kept requests would otherwise wait for weights that nobody means to send.
    abort_from(0, first_held_, "an update failed: " + why_not_serving());
    throw;
  }
}

void Dispatcher::end_turn() {
  const Lock lock(mutex_);
  if (!status_.can_serve()) abort_from(first_held_, next_id_, why_not_serving());
  router_.hold_from(std::nullopt);
  turn_owners_.clear();
  changed_.notify_all();
}

void Dispatcher::close() {
  Lock lock(mutex_);
  if (!end_) end_ = kShutDown;
  router_.close();
  changed_.notify_all();
  changed_.wait(lock, [&] { return !router_.awaits_samples() || have_reports_ended_; });
}

void Dispatcher::check_not_delivering() const {
  const Lock lock(mutex_);
  if (std::this_thread::get_id() == delivery_thread_) {
    fail<InvalidArgument>("an output callback cannot make a control call or shut its engine down");
  }
}

void Dispatcher::deliver_reports(
    const std::function<std::optional<std::string>()>& explain_failure) {
  Lock lock(mutex_);
  delivery_thread_ = std::this_thread::get_id();
  lock.unlock();
  while (std::optional<worker::Report> report = port_.reports.pop()) {
    lock.lock();
    replica_stats_[report->replica] = report->stats;
    if (report->handovers) changed_.notify_all();
    std::vector<RequestOutput> outputs = router_.take_report(std::move(*report));
    lock.unlock();
    for (RequestOutput& output : outputs) deliver(std::move(output));
  }

  const std::optional<std::string> failure = explain_failure();
  lock.lock();
  end_ = failure ? "the engine failed: " + *failure : kShutDown;
  have_reports_ended_ = true;
  changed_.notify_all();
  while (!pending_.empty()) {
    RequestOutput last{
        .id = pending_.begin()->first, .status = RequestStatus::kEngineFailed, .error = *end_};
    lock.unlock();
    deliver(std::move(last));
    lock.lock();
  }
  delivery_thread_ = {};  // The system may reuse the id.
}

void Dispatcher::deliver(RequestOutput output) {
  // Only this thread removes callbacks, so the reference stays valid outside the lock.
  Lock lock(mutex_);
  const RequestId id = output.id;
  const OutputCallback& callback = pending_.at(id).on_output;
  decltype(pending_)::node_type last;
  if (output.status != RequestStatus::kRunning) {
    last = pending_.extract(id);
    changed_.notify_all();
  }
  lock.unlock();
  try {
    callback(std::move(output));
  } catch (const std::exception& error) {
    log::error("the output callback of request {} threw: {}", id, error.what());
  }
}

}  // namespace lockstep::engine
