#include "worker/update/controller.h"

#include <algorithm>

#include "worker/peers/agreement.h"

namespace lockstep::worker {
namespace {

using Kind = Control::Kind;

std::string describe(MemoryTags tags) {
  return fmt::format("weights={}, kv_cache={}", tags.weights, tags.kv_cache);
}

// Folders may differ between hosts, and WeightStore compares the steps of an update itself.
std::string describe(const LocalCall& call) {
  const Control& control = call.control;
  const char* origin = call.shard_holders != nullptr ? " from shard holders" : "";
  switch (control.kind) {
    case Kind::kLoad: return "update_weights_from_disk";
    case Kind::kPutAdapter: return fmt::format("an update of \"{}\"{}", control.adapter, origin);
    case Kind::kRemoveAdapter: return fmt::format("remove_adapter(\"{}\")", control.adapter);
    case Kind::kDigest: return "weights_digest";
    case Kind::kSleep: return fmt::format("sleep({}, {})", control.level, describe(control.tags));
    case Kind::kWake: return fmt::format("wake_up({})", describe(control.tags));
    case Kind::kPause: return "pause";
    case Kind::kResume: return "resume";
    case Kind::kResetCache: return "reset_prefix_cache";
    case Kind::kShutdown: return "shutdown";
    case Kind::kPut:
    case Kind::kPutAndCommit: break;
  }
  return fmt::format("an update{}", origin);
}

}  // namespace

Status Controller::execute(const Control& control) {
  // A replica that shuts down takes part only to refuse the call that the others wait in.
  const bool has_caller = caller_ != nullptr && control.kind != Kind::kShutdown;
  const std::optional<LocalCall> call = has_caller ? caller_->calls.pop() : LocalCall{control};
  if (!call) fail<CommError>("the engine was shut down during a call of its other ranks");

  const bool needs_peers = control.kind != Kind::kResetCache;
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
  if (has_caller) caller_->outcomes.push(outcome);
  return outcome.status;
}

void Controller::check_calls_agree(comm::Group& group, const LocalCall& call) {
  const auto mismatch = attempt([&] {
    require_same(group, caller_ != nullptr ? std::optional(describe(call)) : std::nullopt,
                 "made different calls");
  });
  if (!mismatch) return;
  // A rank that gave an update up before it knew the shard holders has the better explanation.
  run_together(group, [&] {
    if (call.abandoned) fail<InvalidArgument>("the update was abandoned: {}", *call.abandoned);
  });
  mismatch->raise();
}

// A worker is no member of the holders' group, and would fall out of step with those that are.
void Controller::check_holders_reach_all(const LocalCall& call) {
  if (std::ranges::count(all_gather_value(peers_, caller_ != nullptr ? 1 : 0), 0) == 0) return;
  run_together(peers_, [&] {
    if (call.shard_holders == nullptr) return;
    // The holders on other engines are in their update's first agreement, and hear it there.
    run_together(*call.shard_holders, [] {
      fail<InvalidArgument>(
          "this engine has worker processes, which shard holders cannot reach; give each of its "
          "ranks an Engine, or send whole tensors");
    });
  });
}

void Controller::apply(const LocalCall& call, Outcome& outcome) {
  const Control& control = call.control;
  switch (control.kind) {
    case Kind::kPut:
    case Kind::kPutAndCommit:
      check_holders_reach_all(call);
      weights_.put(call, control.kind == Kind::kPutAndCommit);
      return wake({.kv_cache = false});
    case Kind::kLoad: weights_.update_from_disk(control); return wake({.kv_cache = false});
    case Kind::kPutAdapter: return put_adapter(call);
    case Kind::kRemoveAdapter: return adapters_.remove(control.adapter);
    case Kind::kDigest: outcome.digest = adapters_.digest(); return;
    case Kind::kSleep: return sleep(control.level, control.tags);
    case Kind::kWake: return wake(control.tags);
    case Kind::kPause:
    case Kind::kResume: is_paused_ = control.kind == Kind::kPause; return;
    case Kind::kResetCache:
    case Kind::kShutdown: return;  // The leader does those.
  }
}

void Controller::put_adapter(const LocalCall& call) {
  check_holders_reach_all(call);
  for_adapter(call.control.adapter, [&] { adapters_.put(call); });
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
