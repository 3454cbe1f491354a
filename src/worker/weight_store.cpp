#include "worker/weight_store.h"

#include <algorithm>

#include "weights/inspection.h"
#include "weights/loader.h"
#include "weights/names.h"
#include "worker/agreement.h"
#include "worker/messages.h"

namespace lockstep::worker {
namespace {

using weights::Offer;
using weights::TensorPart;

std::vector<Offer> without_values(std::span<const HeldOffer> held) {
  std::vector<Offer> offers(held.size());
  std::ranges::transform(held, offers.begin(), &HeldOffer::offer);
  return offers;
}

bool are_same_memory(const HeldOffer& a, const HeldOffer& b) {
  return a.values.data == b.values.data && a.values.dtype == b.values.dtype &&
         a.values.strides == b.values.strides && a.offer.part.box == b.offer.part.box;
}

}  // namespace

WeightStore::WeightStore(Platform& platform, Region& memory, const weights::WeightTable& table,
                         Dtype dtype, comm::Group& peers, std::function<void()> poll)
    : platform_(platform),
      memory_(memory),
      table_(table),
      dtype_(dtype),
      peers_(peers),
      poll_(std::move(poll)),
      ledger_(table.parts(), table.aliases()) {}

void WeightStore::load(const EngineOptions& options) {
  wake();
  const auto source = options.load_format == LoadFormat::kDummy
                          ? weights::make_dummy_source(table_)
                          : weights::open_checkpoint(options.model, table_);
  weights::read_weights(table_, *source,
                        [&](const Weight& weight, const Box& box, const TensorView& values) {
                          poll_();
                          platform_.write_weight(weight, box, values);
                        });
  platform_.synchronize();
}

void WeightStore::update_from_disk(const std::string& folder) {
  // Reading it all once more costs far less than losing the old version to a bad file.
  run_together(peers_, [&] {
    weights::read_weights(table_, *weights::open_checkpoint(folder, table_),
                          [&](auto&&...) { poll_(); });
  });
  ledger_.begin_writing();
  run_together(peers_, [&] { load({.model = folder}); });
  ledger_.commit_all();
}

// With shard holders, errors must reach two groups: the holders, which span several engines, and
// this engine's ranks. So each phase among the holders ends in an agreement among the ranks.
void WeightStore::put(const LocalCall& call, bool commits) {
  comm::Group& holders = call.shard_holders != nullptr ? *call.shard_holders : peers_;
  std::vector<HeldOffer> offers;
  run_together(peers_, [&] {
    offers = collect_offers(holders, call, commits);
    inspect_offers(holders, offers);
    offers = admit(std::move(offers), commits);
  });
  require_same(peers_, ledger_.summary(), "got different updates");
  if (!offers.empty()) ledger_.begin_writing();
  wake();
  run_together(peers_, [&] { exchange_weights(holders, offers, table_, platform_); });
  if (commits) ledger_.commit();
}

// Everybody's offers, in rank order.
std::vector<HeldOffer> WeightStore::collect_offers(comm::Group& group, const LocalCall& call,
                                                   bool commits) {
  std::vector<HeldOffer> own;
  run_together(group, [&] {
    if (call.abandoned) fail<InvalidArgument>("the update was abandoned: {}", *call.abandoned);
    for (const NamedTensor& tensor : call.tensors) {
      if (weights::is_derived(tensor.name)) continue;
      own.push_back(
          {{weights::describe(tensor), tensor.values.dtype, group.rank()}, tensor.values});
      ledger_.check_part(own.back().offer.part);
    }
  });
  require_same(group, commits ? "it ends" : "it goes on", "disagree on the update's length");

  std::vector<HeldOffer> all;
  size_t next_own = 0;
  for (const std::vector<Offer>& offers : all_gather_value(group, without_values(own))) {
    for (const Offer& offer : offers)
      all.push_back(offer.holder == group.rank() ? own[next_own++] : HeldOffer{offer});
  }
  // The holders may belong to engines of another model.
  run_together(group, [&] {
    for (const HeldOffer& held : all) ledger_.check_part(held.offer.part);
  });
  return all;
}

// Refuses NaN and infinity, and fills in the fingerprints that the ledger wants.
void WeightStore::inspect_offers(comm::Group& group, std::vector<HeldOffer>& offers) const {
  const std::vector<bool> needed = ledger_.needs_fingerprints(without_values(offers));
  std::map<size_t, uint64_t> own;
  run_together(group, [&] {
    for (size_t i = 0; i < offers.size(); ++i) {
      const auto& [offer, values] = offers[i];
      if (offer.holder != group.rank()) continue;
      // A state dict lists a tied tensor twice.
      const auto seen = std::ranges::find_if(
          own, [&](const auto& entry) { return are_same_memory(offers[entry.first], offers[i]); });
      const weights::Inspection found =
          seen != own.end() ? weights::Inspection{true, seen->second}
                            : weights::inspect(values, offer.part.box.offset, dtype_, needed[i]);
      if (!found.is_finite) fail<InvalidArgument>("{} holds NaN or infinity", offer.part.name);
      if (needed[i]) own[i] = found.fingerprint;
    }
  });
  for (const auto& fingerprints : all_gather_value(group, own)) {
    for (const auto& [index, fingerprint] : fingerprints)
      offers[index].offer.fingerprint = fingerprint;
  }
}

// The offers that are to be written, under the names that they are stored by.
std::vector<HeldOffer> WeightStore::admit(std::vector<HeldOffer> offers, bool commits) {
  std::vector<HeldOffer> useful;
  for (const size_t index : ledger_.receive(without_values(offers))) {
    TensorPart& part = useful.emplace_back(std::move(offers[index])).offer.part;
    part.name = ledger_.stored_name(part.name);
  }
  if (commits) ledger_.check_complete();
  return useful;
}

void WeightStore::abandon() { ledger_.abandon(); }

void WeightStore::discard() {
  ledger_.discard_all();
  memory_.decommit();
}

std::string WeightStore::digest(comm::Group& tp) {
  if (const std::string missing = ledger_.describe_missing(); !missing.empty()) {
    fail<NotServing>("there is no digest while weights are missing: {}", missing);
  }
  std::vector<TensorPart> shares;
  size_t own_start = 0;
  const auto tables = all_gather_value(tp, table_.parts());
  for (int rank = 0; rank < tp.size(); ++rank) {
    if (rank == tp.rank()) own_start = shares.size();
    shares.insert(shares.end(), tables[rank].begin(), tables[rank].end());
  }
  std::vector<TensorPart> wholes = table_.parts();
  for (TensorPart& whole : wholes) whole.box = Box::whole(whole.shape);

  std::vector<uint64_t> own(wholes.size());
  for (weights::Copy copy : weights::plan_copies(wholes, shares).copies) {
    copy.offer -= own_start;
    if (copy.offer < wholes.size()) own[copy.need] += fingerprint(copy);
  }
  weights::Digest digest;
  for (const std::vector<uint64_t>& sums : all_gather_value(tp, own)) {
    for (size_t i = 0; i < wholes.size(); ++i) digest.add(wholes[i].name, wholes[i].shape, sums[i]);
  }
  std::string result = std::move(digest).finish(dtype_);
  require_same(peers_, result, "hold different weights");
  return result;
}

uint64_t WeightStore::fingerprint(const weights::Copy& copy) const {
  uint64_t sum = 0;
  for (const Box& slab : weights::cut_into_slabs(copy.box)) {
    const comm::Tensor values = comm::Tensor::empty(dtype_, slab.extent);
    platform_.read_weight(table_.weight(copy.offer),
                          slab.relative_to(table_.parts()[copy.offer].box), values);
    sum += weights::inspect(values, slab.offset, dtype_, true).fingerprint;
  }
  return sum;
}

}  // namespace lockstep::worker
