#include "worker/update/controller.h"

#include <algorithm>

#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

std::string describe(const LocalCall& call) {
  return std::visit([](const auto& control) { return control.describe(); }, call.control) +
         (call.shard_holders != nullptr ? " from shard holders" : "");
}

}  // namespace

Status Controller::execute(const Control& control) {
  const bool has_caller = caller_ != nullptr && !std::holds_alternative<control::Shutdown>(control);
  const std::optional<LocalCall> call = has_caller ? caller_->calls.pop() : LocalCall{control};
  if (!call) fail<CommError>("the engine was shut down during a call of its other ranks");

  const bool needs_peers = !std::holds_alternative<control::ResetPrefixCache>(control);
  comm::Group& group = needs_peers ? peers_ : driven_;
  if (needs_peers) runner_.balancer().finish_moves();
  Outcome outcome;
  const std::optional<Refusal> refusal = attempt([&] {
    check_calls_agree(group, *call);
    apply(*call, outcome);
  });
  group.barrier();  // Throws if it was the job that failed.
  if (refusal) {
    weights_.abandon();
    try {
      refusal->raise();
    } catch (const Error&) {
      outcome.refusal = std::current_exception();
    }
  }

  const weights::Ledger& ledger = weights_.ledger();
  outcome.status = {ledger.version(),  ledger.describe_missing(), asleep_,   ledger.is_open(),
                    ledger.is_whole(), adapters_.list(),          is_paused_};
  if (has_caller) outcome.lacking = ledger.describe_lacking();
  if (has_caller) caller_->outcomes.push(outcome);
  return outcome.status;
}

void Controller::check_calls_agree(comm::Group& group, const LocalCall& call) {
  const auto mismatch = attempt([&] {
    require_same(group, caller_ != nullptr ? std::optional(describe(call)) : std::nullopt,
                 "made different calls");
  });
  if (!mismatch) return;
  // A rank that abandons an update may not know the shard holders yet, so its call looks different.
  // Its reason tells the user more than the mismatch does.
  run_together(group, [&] {
    if (call.abandoned) fail<InvalidArgument>("the update was abandoned: {}", *call.abandoned);
  });
  mismatch->raise();
}

// Shards travel over the trainer's process group. A worker process that the engine has started is
// not in that group, so an engine that has any must refuse them.
void Controller::check_holders_reach_all(const LocalCall& call) {
  if (std::ranges::count(all_gather_value(peers_, caller_ != nullptr ? 1 : 0), 0) == 0) return;
  run_together(peers_, [&] {
    if (call.shard_holders == nullptr) return;
    // Refuse within the holders' group, where the ranks of the other engines are waiting.
    run_together(*call.shard_holders, [] {
      fail<InvalidArgument>(
          "this engine has worker processes, which shard holders cannot reach; give each of its "
          "ranks an Engine, or send whole tensors");
    });
  });
}

// There is one handler for each alternative of Control, or this does not compile.
void Controller::apply(const LocalCall& call, Outcome& outcome) {
  const Overloaded handlers{
      [&](const control::PutWeights& put) {
        check_holders_reach_all(call);
        weights_.put(call, put.commits);
        wake({.kv_cache = false});
      },
      [&](const control::LoadWeights& load) {
        weights_.update_from_disk(load);
        wake({.kv_cache = false});
      },
      [&](const control::PutAdapter& put) {
        check_holders_reach_all(call);
        for_adapter(put.name, [&] { adapters_.put(put, call); });
      },
      [&](const control::RemoveAdapter& remove) { adapters_.remove(remove.name); },
      [&](control::DigestWeights) { outcome.digest = adapters_.digest(); },
      [&](control::Sleep request) { sleep(request.level, request.tags); },
      [&](control::WakeUp request) { wake(request.tags); },
      [&](control::Pause) { is_paused_ = true; },
      [&](control::Resume) { is_paused_ = false; },
      [](control::ResetPrefixCache) {},  // The cache is the leader's; see Replica::make_call().
      [](control::Shutdown) {},
  };
  std::visit(handlers, call.control);
}

void Controller::sleep(int level, MemoryTags tags) {
  if (level != 1 && level != 2)
    fail<InvalidArgument>("the sleep level is {}; it must be 1 or 2", level);
  if (tags.kv_cache && !asleep_.kv_cache) do_or_fail_job("sleep", [&] { runner_.sleep(); });
  if (tags.weights && level == 1) do_or_fail_job("sleep", [&] { weights_.offload(); });
  if (tags.weights && level == 2) weights_.discard();
  if (tags.weights) do_or_fail_job("sleep", [&] { adapters_.offload(); });
  asleep_ = {asleep_.weights || tags.weights, asleep_.kv_cache || tags.kv_cache};
}

void Controller::wake(MemoryTags tags) {
  if (tags.weights) do_or_fail_job("wake up", [&] { weights_.wake(); });
  if (tags.weights) do_or_fail_job("wake up", [&] { adapters_.wake(); });
  if (tags.kv_cache && asleep_.kv_cache) do_or_fail_job("wake up", [&] { runner_.wake(); });
  asleep_ = {asleep_.weights && !tags.weights, asleep_.kv_cache && !tags.kv_cache};
}

}  // namespace lockstep::worker
