#include "engine/requests/replica_router.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "lockstep/plugin/batch.h"

namespace lockstep::engine {
namespace {

// An index then takes about 20 MB at most.
constexpr int64_t kMaxIndexedBlocks = 1 << 18;
// A conversation forks too, where its template drops the reasoning or a client tries again.
constexpr int kForksOfSharedPrefix = 4;
// A turn waits behind one whole batch for its replica. Past that, a replica that has room takes it.
constexpr int kBatchesForOwnPrefix = 2;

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

ReplicaRouter::ReplicaRouter(int replicas, Room room, Send send)
    : room_(room), send_(std::move(send)), loads_(replicas) {
  const int64_t blocks = std::min(room.cached_tokens / kBlockTokens, kMaxIndexedBlocks);
  if (replicas > 1 && blocks > 0) indexes_.resize(replicas, PrefixIndex(blocks));
}

void ReplicaRouter::submit(worker::Submit request) {
  const RequestId id = request.id;
  queue_.emplace(request.priority, id);
  waiting_.emplace(id, std::move(request));
  fill_replicas();
}

void ReplicaRouter::abort(const worker::Abort& abort) {
  const RequestId id = abort.id;
  if (const auto waiting = waiting_.find(id); waiting != waiting_.end()) send(waiting);
  if (const auto sent = sent_.find(id); sent != sent_.end()) send_(sent->second.replica, abort);
}

void ReplicaRouter::hold_from(std::optional<RequestId> id) {
  first_held_ = id;
  fill_replicas();
}

void ReplicaRouter::send_all_waiting() {
  while (!waiting_.empty()) send(waiting_.begin());
}

void ReplicaRouter::take_report(const worker::Report& report) {
  Load& load = loads_[report.replica];
  load.ended_samples = report.ended_samples;
  for (const RequestOutput& output : report.outputs) {
    if (!indexes_.empty()) note_tokens(output);
    if (output.status == RequestStatus::kRunning) continue;
    load.prompt_tokens -= sent_.at(output.id).prompt_tokens;
    sent_.erase(output.id);
  }
  fill_replicas();
}

std::vector<int64_t> ReplicaRouter::requests_per_replica() const {
  std::vector<int64_t> counts(loads_.size());
  std::ranges::transform(loads_, counts.begin(), &Load::requests);
  return counts;
}

int64_t ReplicaRouter::unfinished_samples() const {
  int64_t samples = 0;
  for (const Load& load : loads_) samples += load.live_samples();
  for (const auto& [id, request] : waiting_) samples += request.params.n;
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

void ReplicaRouter::send(Waiting::iterator request) {
  worker::Submit submit = std::move(waiting_.extract(request).mapped());
  queue_.erase({submit.priority, submit.id});
  Sent sent{choose(submit).replica, std::ssize(submit.prompt)};
  if (!indexes_.empty()) {
    indexes_[sent.replica].add(path_of(submit), submit.id);
    sent.prompt_tip = path_of(submit).tip;
  }
  Load& load = loads_[sent.replica];
  ++load.requests;
  load.samples += submit.params.n;
  load.prompt_tokens += sent.prompt_tokens;
  sent_.emplace(submit.id, sent);
  send_(sent.replica, std::move(submit));
}

void ReplicaRouter::fill_replicas() {
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto [priority, id] = *next++;
    if (first_held_ && id >= *first_held_) {  // And so are the rest of its priority.
      next = queue_.upper_bound({priority, std::numeric_limits<RequestId>::max()});
      continue;
    }
    const auto request = waiting_.find(id);
    if (!choose(request->second).can_take_it) return;
    send(request);
  }
}

}  // namespace lockstep::engine
