#include "comm/transport/host_backend.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/hash.h"
#include "base/range.h"
#include "comm/control/setup.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

namespace lockstep::comm {
namespace {

enum Tag { kGroupTag, kPairTag };

constexpr size_t kPageBytes = 4096;
constexpr size_t kMaxPairOutboxBytes = 128 << 10;
/// Up to this many bytes from all peers together, an all-reduce is faster if every rank sums
/// everything than if each sums a share and a second round spreads the sums.
constexpr size_t kMaxOneRoundBytes = 32 << 10;

size_t outbox_bytes_for(size_t buffer_bytes, int members) {
  const size_t least = 2 * Lane::kHeaderBytes * members;
  return round_up(std::max(buffer_bytes / 2, least), kPageBytes);
}

/// How much of a view lies in the `capacity` bytes from `offset`.
size_t chunk_of(const TensorView* view, size_t offset, size_t capacity) {
  const size_t total = view != nullptr ? view->nbytes() : 0;
  return std::min(total - std::min(total, offset), capacity);
}

uint64_t edge_fingerprint(const TensorView* view, int from, int to) {
  if (view == nullptr) return 0;
  return mix_bits(fingerprint(*view) + (static_cast<uint64_t>(from) << 32 | to));
}

std::byte* bytes_of(const TensorView& view) { return static_cast<std::byte*>(view.data); }

}  // namespace

HostBackend::HostBackend(Setup& setup, Channel& channel, const CallLog& log, Fabric::Plan plan,
                         size_t buffer_bytes)
    : log_(log),
      fabric_(setup, channel, std::move(plan)),
      outbox_bytes_(outbox_bytes_for(buffer_bytes, size())),
      pair_outbox_bytes_(std::min(outbox_bytes_, kMaxPairOutboxBytes)),
      pair_lanes_(size()),
      scratch_(map_private_memory(outbox_bytes_)),
      routes_(size()),
      lengths_(size()),
      terms_(size()) {
  fabric_.connect(setup, fabric_.near().size() * near_stride(), size() * far_stride());
  std::vector<Lane::Party> parties(size());
  for (int member = 0; member < size(); ++member) parties[member] = {member, memory_of(member)};
  group_lane_.emplace(fabric_, std::move(parties), outbox_bytes_, kGroupTag);
}

std::byte* HostBackend::memory_of(int member) const {
  if (!fabric_.is_near(member)) return fabric_.private_memory() + member * far_stride();
  return fabric_.shared_memory() + fabric_.near_index(member) * near_stride();
}

Lane& HostBackend::pair_lane(int peer) {
  const auto party = [&](int member, int other) {
    const size_t near_offset = 2 * (outbox_bytes_ + other * pair_outbox_bytes_);
    const size_t offset = fabric_.is_near(member) ? near_offset : outbox_bytes_;
    return Lane::Party{member, memory_of(member) + offset};
  };
  if (!pair_lanes_[peer]) {
    const int low = std::min(rank(), peer);
    const int high = std::max(rank(), peer);
    pair_lanes_[peer].emplace(fabric_, std::vector{party(low, high), party(high, low)},
                              pair_outbox_bytes_, kPairTag);
  }
  return *pair_lanes_[peer];
}

template <typename RouteOf>
void HostBackend::begin(Lane& lane, Layout layout, const RouteOf& route_of) {
  lane_ = &lane;
  layout_ = layout;
  stamp_ = {log_.current().signature(), 0};
  const int self = lane.self();
  for (int party = 0; party < lane.size(); ++party) {
    const Route& route = routes_[party] = route_of(party);
    if (party == self) continue;
    stamp_.balance += edge_fingerprint(route.out, self, party);
    stamp_.balance -= edge_fingerprint(route.in, party, self);
  }
}

void HostBackend::all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) {
  if (size() == 1) return copy_bytes(input, output);
  begin(*group_lane_, Layout::kCommon, [&](int) { return Route{&input, &input}; });
  if (size() == 2 || input.nbytes() * (size() - 1) <= kMaxOneRoundBytes) {
    reduce_routes(output, op);
  } else {
    reduce_in_shares(output, input, op);
  }
}

void HostBackend::reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) {
  if (size() == 1) return copy_bytes(inputs[0], output);
  begin(*group_lane_, Layout::kSections, [&](int to) { return Route{&inputs[to], &output}; });
  reduce_routes(output, op);
}

void HostBackend::all_gather(Views outputs, const TensorView& input) {
  begin(*group_lane_, Layout::kCommon, [&](int from) { return Route{&input, &outputs[from]}; });
  transfer();
}

void HostBackend::gather(Views outputs, const TensorView& input, int root) {
  begin(*group_lane_, Layout::kCommon, [&](int party) {
    return Route{party == root ? &input : nullptr, rank() == root ? &outputs[party] : nullptr};
  });
  transfer();
}

void HostBackend::all_to_all(Views outputs, Views inputs) {
  begin(*group_lane_, Layout::kSections,
        [&](int party) { return Route{&inputs[party], &outputs[party]}; });
  transfer();
}

void HostBackend::broadcast(const TensorView& tensor, int root) {
  begin(*group_lane_, Layout::kCommon, [&](int party) {
    return Route{rank() == root ? &tensor : nullptr, party == root ? &tensor : nullptr};
  });
  transfer();
}

void HostBackend::barrier() {
  begin(*group_lane_, Layout::kCommon, [](int) { return Route{}; });
  transfer();
}

void HostBackend::send(const TensorView& tensor, int peer) {
  transfer_pair(peer, {.out = &tensor});
}

void HostBackend::recv(const TensorView& tensor, int peer) { transfer_pair(peer, {.in = &tensor}); }

void HostBackend::transfer_pair(int peer, Route route) {
  Lane& lane = pair_lane(peer);
  begin(lane, Layout::kCommon, [&](int party) { return party == lane.self() ? Route{} : route; });
  transfer();
}

void HostBackend::publish_chunk(size_t offset) {
  const size_t capacity = lane_->capacity(layout_);
  bool more = false;
  bool packed = false;
  for (int party = 0; party < lane_->size(); ++party) {
    const TensorView* view = routes_[party].out;
    lengths_[party] = chunk_of(view, offset, capacity);
    if (lengths_[party] == 0) continue;
    more = more || view->nbytes() > offset + capacity;
    if (party == lane_->self() || (packed && layout_ == Layout::kCommon)) continue;
    pack(*view, offset, lengths_[party], lane_->outbox(layout_, party));
    packed = true;
  }
  lane_->publish(stamp_, more, layout_, lengths_);
}

bool HostBackend::collect() {
  const Lane::Round round = lane_->collect();
  if (!round.in_step) report_mismatch();
  return round.more;
}

// All parties have seen the mismatch in the same round, so they can use one more round to tell each
// other which calls they made.
void HostBackend::report_mismatch() {
  std::string mine = log_.describe(log_.current()) + describe_routes();
  mine.resize(std::min(mine.size(), lane_->capacity(Layout::kCommon) - 1));
  std::memcpy(lane_->outbox(Layout::kCommon, 0), mine.c_str(), mine.size() + 1);
  std::ranges::fill(lengths_, mine.size() + 1);
  lane_->publish({}, false, Layout::kCommon, lengths_);
  lane_->collect();

  std::vector<int> ranks;
  std::vector<std::string> calls;
  for (int party = 0; party < lane_->size(); ++party) {
    ranks.push_back(fabric_.channel().id().ranks[lane_->member(party)]);
    calls.emplace_back(reinterpret_cast<const char*>(lane_->inbox(Layout::kCommon, party)));
  }
  fail<CommError>("the ranks made different calls:{}", list_by_rank(ranks, calls));
}

// Only what the log's entry doesn't show: the shapes of the members' shares.
std::string HostBackend::describe_routes() const {
  const Op op = log_.current().call().op;
  const auto list = [&](const char* verb, const TensorView* Route::* side) {
    std::string text;
    for (int party = 0; party < lane_->size() && routes_[party].*side != nullptr; ++party) {
      text += fmt::format("{} {}", party == 0 ? verb : ",", describe(*(routes_[party].*side)));
    }
    return text;
  };
  if (log_.current().call().cargo != Cargo::kTensor) return "";
  const bool scatters = op == Op::kReduceScatter || op == Op::kAllToAll;
  const bool gathers = op == Op::kAllGather || op == Op::kGather || op == Op::kAllToAll;
  return (scatters ? list("; sends", &Route::out) : "") +
         (gathers ? list("; expects", &Route::in) : "");
}

void HostBackend::transfer() {
  const size_t capacity = lane_->capacity(layout_);
  const Route& own = routes_[lane_->self()];
  bool more = true;
  for (size_t offset = 0; more; offset += capacity) {
    publish_chunk(offset);
    // While the peers catch up, and this chunk is still in the cache.
    if (own.out != nullptr && own.in != nullptr) {
      copy_bytes(*own.out, *own.in, offset, chunk_of(own.in, offset, capacity));
    }
    more = collect();
    for (int party = 0; party < lane_->size(); ++party) {
      const TensorView* view = routes_[party].in;
      if (party == lane_->self() || view == nullptr) continue;
      unpack(lane_->inbox(layout_, party), *view, offset, chunk_of(view, offset, capacity));
    }
  }
}

void HostBackend::reduce_routes(const TensorView& output, ReduceOp op) {
  const size_t capacity = lane_->capacity(layout_);
  const bool direct = output.is_contiguous();
  bool more = true;
  for (size_t offset = 0; more; offset += capacity) {
    publish_chunk(offset);
    more = collect();
    const size_t length = chunk_of(&output, offset, capacity);
    if (length == 0) continue;
    std::byte* const result = direct ? bytes_of(output) + offset : scratch_.get();
    reduce_inboxes(layout_, *routes_[rank()].out, offset, length, op, result);
    if (!direct) unpack(result, output, offset, length);
  }
}

void HostBackend::reduce_in_shares(const TensorView& output, const TensorView& input, ReduceOp op) {
  const size_t element = size_of(input.dtype);
  const size_t step = lane_->capacity(Layout::kSections) * size();
  for (size_t offset = 0; offset < input.nbytes(); offset += step) {
    const size_t count = chunk_of(&input, offset, step) / element;
    const auto share = [&](int party) { return even_share(count, size(), party).scaled(element); };
    for (int party = 0; party < size(); ++party) {
      lengths_[party] = share(party).size();
      if (party == rank()) continue;
      pack(input, offset + share(party).begin, lengths_[party],
           lane_->outbox(Layout::kSections, party));
    }
    lane_->publish(stamp_, false, Layout::kSections, lengths_);
    collect();

    const Range own = share(rank());
    reduce_inboxes(Layout::kSections, input, offset + own.begin, own.size(), op,
                   lane_->outbox(Layout::kCommon, rank()));
    std::ranges::fill(lengths_, own.size());
    lane_->publish(stamp_, false, Layout::kCommon, lengths_);
    collect();
    for (int party = 0; party < size(); ++party) {
      unpack(lane_->inbox(Layout::kCommon, party), output, offset + share(party).begin,
             share(party).size());
    }
  }
}

void HostBackend::reduce_inboxes(Layout layout, const TensorView& own, size_t offset, size_t length,
                                 ReduceOp op, std::byte* result) {
  for (int party = 0; party < size(); ++party) terms_[party] = lane_->inbox(layout, party);
  if (own.is_contiguous()) {
    terms_[rank()] = bytes_of(own) + offset;
  } else {
    pack(own, offset, length, scratch_.get());
    terms_[rank()] = scratch_.get();
  }
  reduce(terms_, result, length, own.dtype, op);
}

}  // namespace lockstep::comm
