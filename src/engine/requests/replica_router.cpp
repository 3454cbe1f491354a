#include "engine/requests/replica_router.h"

#include <algorithm>
#include <tuple>

#include "base/range.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::engine {
namespace {

// An index then takes about 20 MB at most.
constexpr int64_t kMaxIndexedBlocks = 1 << 18;
// A conversation forks too, where its template drops the reasoning or a client tries again.
constexpr int kForksOfSharedPrefix = 4;
// A turn waits behind one whole batch for its replica. Past that, a replica that has room takes it.
constexpr int kBatchesForOwnPrefix = 2;
// After a leader has found nothing worth moving.
constexpr int kStepsBetweenAsks = 8;

// The end of a finished sample is indexed too, as a path of one block under a hash of its own.
PrefixIndex::Path end_of_sample(uint64_t last_block, std::span<const TokenId> rest) {
  const std::string_view bytes(reinterpret_cast<const char*>(rest.data()), rest.size_bytes());
  PrefixIndex::Path path;
  path.blocks = {hash_bytes(bytes, {.high = last_block}).low};
  return path;
}

// If the prompt goes on from a sample that ended within `next_block`, `user` takes that end over,
// and the result is the request that had it before.
std::optional<RequestId> take_over_sample(PrefixIndex& index, uint64_t last_block,
                                          std::span<const TokenId> next_block, RequestId user) {
  for (size_t size = next_block.size(); size > 0; --size) {
    const PrefixIndex::Path end = end_of_sample(last_block, next_block.first(size));
    const PrefixIndex::Match match = index.match(end);
    if (match.blocks == 0) continue;
    index.add(end, user);
    return match.last_user;
  }
  return std::nullopt;
}

}  // namespace

ReplicaRouter::ReplicaRouter(int replicas, Room room, Send send,
                             std::optional<sched::StepCosts> costs)
    : room_(room), send_(std::move(send)), costs_(costs), loads_(replicas) {
  const int64_t blocks = std::min(room.cached_tokens / kBlockTokens, kMaxIndexedBlocks);
  if (replicas > 1 && blocks > 0) indexes_.resize(replicas, PrefixIndex(blocks));
}

void ReplicaRouter::submit(worker::Submit request) {
  const RequestId id = request.id;
  if (!is_held(id)) queue_.emplace(request.priority, id);
  waiting_samples_ += request.params.n;
  waiting_.emplace(id, std::move(request));
  fill_replicas();
}

void ReplicaRouter::abort(const worker::Abort& abort) {
  if (const auto waiting = waiting_.find(abort.id); waiting != waiting_.end()) send(waiting);
  for (const RequestId part : splits_.parts_of(abort.id)) {
    const auto sent = sent_.find(part);
    if (sent == sent_.end() || sent->second.abort_error) continue;
    sent->second.abort_error = abort.error;
    send_(sent->second.replica, worker::Abort{part, abort.error});
  }
}

void ReplicaRouter::hold_from(std::optional<RequestId> id) {
  for (auto last = waiting_.rbegin(); last != waiting_.rend() && is_held(last->first); ++last)
    queue_.emplace(last->second.priority, last->first);
  first_held_ = id;
  for (auto last = waiting_.rbegin(); last != waiting_.rend() && is_held(last->first); ++last)
    queue_.erase({last->second.priority, last->first});
  fill_replicas();
}

void ReplicaRouter::close() {
  costs_.reset();
  while (!waiting_.empty()) send(waiting_.begin());
}

bool ReplicaRouter::awaits_samples() const { return std::ranges::any_of(loads_, &Load::is_asked); }

std::vector<RequestOutput> ReplicaRouter::take_report(worker::Report report) {
  Load& load = loads_[report.replica];
  load.ended_samples = report.ended_samples;
  load.steps = report.stats.steps;
  if (report.handovers) pass_on(std::move(*report.handovers), report.replica);
  std::vector<RequestOutput> outputs;
  for (RequestOutput& piece : report.outputs) {
    if (!indexes_.empty()) note_tokens(piece);
    if (piece.status != RequestStatus::kRunning) {
      load.prompt_tokens -= sent_.at(piece.id).prompt_tokens;
      sent_.erase(piece.id);
    }
    // The other parts fail with it.
    if (piece.status == RequestStatus::kFailed) abort({splits_.request_of(piece.id), piece.error});
    if (auto output = splits_.join(std::move(piece))) outputs.push_back(std::move(*output));
  }
  fill_replicas();
  ask_for_samples();
  return outputs;
}

std::vector<int64_t> ReplicaRouter::requests_per_replica() const {
  std::vector<int64_t> counts(loads_.size());
  std::ranges::transform(loads_, counts.begin(), &Load::requests);
  return counts;
}

int64_t ReplicaRouter::unfinished_samples() const {
  int64_t samples = waiting_samples_;
  for (const Load& load : loads_) samples += load.live_samples();
  return samples;
}

bool ReplicaRouter::has_room(const Load& load, int batches) const {
  return load.live_samples() < batches * room_.samples &&
         load.prompt_tokens < batches * room_.prompt_tokens;
}

auto ReplicaRouter::busyness(const Load& load) const {
  return std::tuple(!has_room(load), load.live_samples(), load.prompt_tokens, load.requests);
}

const PrefixIndex::Path& ReplicaRouter::path_of(const worker::Submit& request) {
  if (last_path_.first != request.id) last_path_ = {request.id, PrefixIndex::Path(request)};
  return last_path_.second;
}

// A prefix that many requests share, such as a system prompt, must not draw them all to one
// replica. Each replica computes it once instead. A conversation has one turn at a time, so a
// prefix counts as shared while another request is using it, and once many have branched off from
// it.
std::optional<int> ReplicaRouter::holder_of_own_prefix(const worker::Submit& request) {
  std::optional<int> holder;
  PrefixIndex::Match longest;
  for (int replica = 0; replica < std::ssize(indexes_); ++replica) {
    const PrefixIndex::Match match = indexes_[replica].match(path_of(request));
    const bool wins_tie = holder && match.blocks == longest.blocks &&
                          busyness(loads_[replica]) < busyness(loads_[*holder]);
    if (match.blocks <= longest.blocks && !wins_tie) continue;
    holder = replica;
    longest = match;
  }
  if (!holder) return std::nullopt;
  // Whoever goes on from a whole sample is its next turn, even if others share all its full blocks.
  const auto rest = std::span(request.prompt).subspan(longest.blocks * kBlockTokens);
  const std::optional<RequestId> last_turn =
      take_over_sample(indexes_[*holder], path_of(request).blocks[longest.blocks - 1],
                       rest.first(std::min<size_t>(rest.size(), kBlockTokens)), request.id);
  if (last_turn && !sent_.contains(*last_turn)) return holder;
  const bool is_shared = sent_.contains(longest.last_user) || longest.forks >= kForksOfSharedPrefix;
  return is_shared ? std::nullopt : holder;
}

ReplicaRouter::Choice ReplicaRouter::choose(const worker::Submit& request) {
  if (request.processor) return {0, has_room(loads_[0])};  // The one in this process.
  const std::optional<int> holder = holder_of_own_prefix(request);
  if (holder && has_room(loads_[*holder], kBatchesForOwnPrefix)) return {*holder, true};
  const auto least =
      std::ranges::min_element(loads_, {}, [this](const Load& load) { return busyness(load); });
  return {static_cast<int>(least - loads_.begin()), has_room(*least)};
}

void ReplicaRouter::note_tokens(const RequestOutput& output) {
  Sent& sent = sent_.at(output.id);
  for (const CompletionOutput& sample : output.outputs) {
    PrefixIndex::Tip& tip =
        sent.sample_tips.try_emplace(sample.index, sent.prompt_tip).first->second;
    indexes_[sent.replica].extend(tip, sample.token_ids, output.id);
    if (sample.finish_reason != FinishReason::kUnfinished && !sample.token_ids.empty())
      indexes_[sent.replica].add(end_of_sample(tip.last_block, tip.rest), output.id);
  }
}

ReplicaRouter::Sent& ReplicaRouter::note_sent(const worker::Submit& request, int replica,
                                              int64_t samples) {
  Sent& sent = sent_[request.id] = {replica, std::ssize(request.prompt)};
  if (!indexes_.empty()) {
    indexes_[replica].add(path_of(request), request.id);
    sent.prompt_tip = path_of(request).tip;
  }
  Load& load = loads_[replica];
  if (load.live_samples() == 0) load.next_ask = load.steps + 1;  // It has nothing to give before.
  load.samples += samples;
  load.prompt_tokens += sent.prompt_tokens;
  return sent;
}

void ReplicaRouter::send(Waiting::iterator request) {
  worker::Submit submit = std::move(waiting_.extract(request).mapped());
  queue_.erase({submit.priority, submit.id});
  waiting_samples_ -= submit.params.n;
  const int replica = choose(submit).replica;
  note_sent(submit, replica, submit.params.n);
  ++loads_[replica].requests;
  send_(replica, std::move(submit));
}

void ReplicaRouter::fill_replicas() {
  while (!queue_.empty()) {
    const auto request = waiting_.find(queue_.begin()->second);
    if (!choose(request->second).can_take_it) return;
    send(request);
  }
}

// Each idle replica has one busy one asked for it, and the busiest is asked first.
void ReplicaRouter::ask_for_samples() {
  if (!costs_) return;
  const int64_t idle = std::ranges::count(loads_, 0, &Load::live_samples);
  const auto on_offer = [](const Load& load) {
    return !load.is_asked && load.steps >= load.next_ask ? load.live_samples() : 0;
  };
  for (int64_t asks = std::ranges::count(loads_, true, &Load::is_asked); asks < idle; ++asks) {
    const auto busiest = std::ranges::max_element(loads_, {}, on_offer);
    if (on_offer(*busiest) < 2) return;
    busiest->is_asked = true;
    const auto its_share = static_cast<int>(ceil_div(idle, std::ssize(loads_) - idle));
    send_(static_cast<int>(busiest - loads_.begin()), worker::AskForSamples{*costs_, its_share});
  }
}

// If new requests have come since the ask, the least busy replica is no longer idle.
void ReplicaRouter::pass_on(std::vector<worker::Handover> handovers, int giver) {
  Load& given = loads_[giver];
  given.is_asked = false;
  if (handovers.empty()) given.next_ask = given.steps + kStepsBetweenAsks;
  const auto least = std::ranges::min_element(
      loads_, {}, [&](const Load& load) { return std::pair(&load == &given, busyness(load)); });
  const auto taker = static_cast<int>(least - loads_.begin());
  for (worker::Handover& handover : handovers) {
    worker::Submit& request = handover.request;
    handover.abort_error = sent_.at(request.id).abort_error;
    request.id = splits_.split(request.id, request.stream);
    Sent& sent = note_sent(request, taker, std::ssize(handover.samples));
    sent.abort_error = handover.abort_error;
    for (const worker::MovedSample& sample : handover.samples) {
      if (indexes_.empty()) break;
      PrefixIndex::Tip& tip = sent.sample_tips[sample.index] = sent.prompt_tip;
      indexes_[taker].extend(tip, sample.tokens, request.id);
    }
    send_(taker, std::move(handover));
  }
}

}  // namespace lockstep::engine
