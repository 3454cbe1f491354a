#include "worker/step/expert_balancer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "weights/table/fused_experts.h"

namespace lockstep::worker {
namespace {

constexpr int kDefaultInterval = 1000;

struct Transfer {
  int sender = 0;
  int receiver = 0;
  int64_t from_slot = 0;  // Among the sender's.
  int64_t to_slot = 0;
};

// A rank copies from itself if it can.
std::vector<Transfer> plan_transfers(const sched::Placement& from, const sched::Placement& to,
                                     std::span<const int64_t> slot_counts) {
  const std::vector<Range> runs = laid_end_to_end(slot_counts);
  const auto holder = [&](int64_t slot) {
    return static_cast<int>(std::ranges::upper_bound(runs, slot, {}, &Range::end) - runs.begin());
  };
  std::vector<Transfer> transfers;
  for (int64_t slot = 0; slot < std::ssize(to); ++slot) {
    if (from[slot] == to[slot]) continue;
    const int receiver = holder(slot);
    int64_t source = runs[receiver].begin;
    while (from[source] != to[slot]) source = (source + 1) % std::ssize(from);
    const int sender = holder(source);
    transfers.push_back(
        {sender, receiver, source - runs[sender].begin, slot - runs[receiver].begin});
  }
  return transfers;
}

std::vector<TensorView> views_of(const std::vector<std::vector<std::byte>>& buffers) {
  std::vector<TensorView> views;
  views.reserve(buffers.size());
  for (const std::vector<std::byte>& bytes : buffers)
    views.push_back(TensorView::contiguous(bytes.data(), Dtype::kU8, {std::ssize(bytes)}));
  return views;
}

}  // namespace

ExpertBalancer::ExpertBalancer(ModelShare& share, const EngineOptions& options, Platform& platform,
                               RankGroups& groups, Region& placements, Region& loads)
    : layers_(share.expert_slots()),
      table_(share.weights()),
      platform_(platform),
      groups_(groups),
      placement_memory_(placements),
      load_memory_(loads),
      runs_ahead_(platform.traits().runs_ahead),
      slot_loads_(share.slot_count()) {
  if (options.enable_eplb) interval_ = options.eplb_interval.value_or(kDefaultInterval);
  for (const layers::ExpertSlots& layer : layers_) {
    sched::Placement& placement = placements_.emplace_back();
    for (int64_t slot = 0; slot < layer.slots.total; ++slot)
      placement.push_back(layer.first_expert_in(slot));
    window_.emplace_back(layer.experts);
    stats_.load_per_rank.resize(layer.slots.widths.size());
  }
  stats_.load_per_expert = window_;
}

void ExpertBalancer::wake() {
  if (layers_.empty()) return;
  placement_memory_.grow_to(slot_loads_.size() * sizeof(int32_t));
  load_memory_.grow_to(slot_loads_.size() * sizeof(int64_t));
  for (size_t layer = 0; layer < layers_.size(); ++layer) upload_placement(layer);
  platform_.upload(load_memory_.start(), std::as_bytes(std::span(slot_loads_)));
  is_awake_ = true;
}

void ExpertBalancer::sleep() {
  collect_loads();
  placement_memory_.decommit();
  load_memory_.decommit();
  is_awake_ = false;
}

const ExpertStats& ExpertBalancer::stats() {
  if (!runs_ahead_) collect_loads();
  return stats_;
}

std::unique_ptr<Download> ExpertBalancer::start_reading_loads() {
  if (!is_awake_) return nullptr;
  return platform_.start_download(load_memory_.start(), slot_loads_.size() * sizeof(int64_t));
}

void ExpertBalancer::collect_loads() {
  if (const std::unique_ptr<Download> loads = start_reading_loads()) count_loads(loads->wait());
}

// The counters only grow, so a download that a later one has overtaken adds nothing.
void ExpertBalancer::count_loads(std::span<const std::byte> counters) {
  std::vector<int64_t> totals(slot_loads_.size());
  std::memcpy(totals.data(), counters.data(), totals.size() * sizeof(int64_t));
  auto total = totals.begin();
  auto counter = slot_loads_.begin();
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    auto expert = placements_[layer].begin();
    for (size_t rank = 0; rank < stats_.load_per_rank.size(); ++rank) {
      for (int64_t slot = 0; slot < layers_[layer].slots.widths[rank]; ++slot, ++expert) {
        const int64_t rows = std::max<int64_t>(*total++ - *counter, 0);
        *counter++ += rows;
        stats_.load_per_rank[rank] += rows;
        stats_.load_per_expert[layer][*expert] += rows;
        window_[layer][*expert] += rows;
      }
    }
  }
}

void ExpertBalancer::after_step() {
  if (!interval_) return;
  if (++steps_ >= *interval_ && moves_.empty()) plan_moves();
  if (!moves_.empty()) make_next_move();
}

void ExpertBalancer::finish_moves() {
  while (!moves_.empty()) make_next_move();
}

void ExpertBalancer::plan_moves() {
  steps_ = 0;
  collect_loads();
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    sched::Placement target =
        sched::rebalance(placements_[layer], layers_[layer].slots.widths, window_[layer]);
    if (target != placements_[layer]) moves_.push_back({layer, std::move(target)});
    std::ranges::fill(window_[layer], 0);
  }
}

void ExpertBalancer::make_next_move() {
  collect_loads();  // They were counted by the old slots.
  const Move move = std::move(moves_.front());
  moves_.pop_front();
  const layers::ExpertSlots& layer = layers_[move.layer];
  move_weights(layer, placements_[move.layer], move.target);
  placements_[move.layer] = move.target;
  upload_placement(move.layer);

  size_t part = layer.first_part;
  for (int64_t slot = layer.slots.own.begin; slot < layer.slots.own.end; ++slot) {
    for (std::string& name :
         weights::expert_tensors(layer.block, move.target[slot], layer.has_bias))
      table_.reassign(part++, std::move(name));
  }
  if (moves_.empty()) ++stats_.rebalances;
}

// The ranks of the group cut and pack their slots alike, so the bytes travel as they are. All are
// read before any is written, since a slot may be both a source and a target.
void ExpertBalancer::move_weights(const layers::ExpertSlots& layer, const sched::Placement& from,
                                  const sched::Placement& to) {
  comm::Group& group = groups_.eplb();
  const size_t bytes = layer.slot_bytes;
  const std::vector<Transfer> transfers = plan_transfers(from, to, layer.slots.widths);
  std::vector<std::vector<std::byte>> sent(group.size());
  std::vector<std::vector<std::byte>> arrived(group.size());
  for (const Transfer& transfer : transfers) {
    if (transfer.receiver == group.rank())
      arrived[transfer.sender].resize(arrived[transfer.sender].size() + bytes);
    if (transfer.sender != group.rank()) continue;
    std::vector<std::byte>& buffer = sent[transfer.receiver];
    buffer.resize(buffer.size() + bytes);
    platform_.download(std::span(buffer).last(bytes), layer.start + transfer.from_slot * bytes);
  }
  group.backend().all_to_all(views_of(arrived), views_of(sent));

  std::vector<size_t> taken(group.size());
  for (const Transfer& transfer : transfers) {
    if (transfer.receiver != group.rank()) continue;
    const size_t offset = taken[transfer.sender]++ * bytes;
    platform_.upload(layer.start + transfer.to_slot * bytes,
                     std::span(arrived[transfer.sender]).subspan(offset, bytes));
  }
  stats_.moved_experts += std::ssize(transfers);
}

void ExpertBalancer::upload_placement(size_t layer) {
  platform_.upload(layers_[layer].placement, std::as_bytes(std::span(placements_[layer])));
}

}  // namespace lockstep::worker
