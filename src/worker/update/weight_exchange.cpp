#include "worker/update/weight_exchange.h"

#include <algorithm>
#include <numeric>

#include "weights/files/coded_tensor.h"
#include "weights/load/loader.h"
#include "weights/table/inspection.h"
#include "worker/peers/agreement.h"
#include "worker/peers/messages.h"

namespace lockstep::worker {
namespace {

using weights::Copy;

// The covers of the table's parts, and then, if the update has any scales, those of each part.
std::vector<weights::TensorPart> list_needs(const weights::WeightTable& table,
                                            std::span<const weights::TensorPart> offers) {
  std::vector<weights::TensorPart> needs = table.covers();
  const auto has_scales = [](const auto& offer) {
    return weights::fp8_codes_name(offer.name).has_value();
  };
  if (std::ranges::none_of(offers, has_scales)) return needs;
  for (size_t part = 0; part < table.parts().size(); ++part) {
    const Shape none{0};
    needs.push_back(is_fp8(table.coding(part)) ? weights::fp8_scales_of(needs[part])
                                               : weights::TensorPart{"", none, Box::whole(none)});
  }
  return needs;
}

// The slabs that this rank wants. It takes from itself what it can, and otherwise from the next
// rank that has it, which spreads the sending among replicas.
std::vector<Copy> plan_slabs(const comm::Group& group, std::span<const HeldOffer> offers,
                             const weights::WeightTable& table) {
  std::vector<size_t> order(offers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) {
    return (offers[i].offer.holder + group.size() - group.rank()) % group.size();
  });
  std::vector<weights::TensorPart> parts;
  parts.reserve(order.size());
  for (const size_t i : order) parts.push_back(offers[i].offer.part);

  std::vector<Copy> slabs;
  for (const Copy& copy : weights::plan_copies(list_needs(table, parts), parts).copies) {
    const size_t offer = order[copy.offer];
    const size_t part = copy.need % table.parts().size();
    const bool is_on_device = offers[offer].offer.is_on_device;
    const bool is_coded = table.coding(part) != Coding::kNone;
    for (const Box& slab : weights::cut_into_slabs(copy.box, is_on_device, is_coded))
      slabs.push_back({part, offer, slab});
  }
  return slabs;
}

// The slabs of one dtype, from the host or from devices. In each round, one slab at most goes from
// each rank to each other.
class Rounds {
 public:
  Rounds(comm::Group& group, std::span<const HeldOffer> offers,
         std::span<const std::vector<Copy>> wanted, Dtype dtype, bool is_on_device)
      : group_(group),
        offers_(offers),
        dtype_(dtype),
        outgoing_(group.size()),
        incoming_(group.size()),
        staging_(group.size()) {
    for (int receiver = 0; receiver < group.size(); ++receiver) {
      std::vector<size_t> counts(group.size());
      for (const Copy& slab : wanted[receiver]) {
        const weights::Offer& offer = offers[slab.offer].offer;
        if (offer.dtype != dtype || offer.is_on_device != is_on_device) continue;
        if (receiver == group.rank()) incoming_[offer.holder].push_back(slab);
        if (offer.holder == receiver) continue;
        if (offer.holder == group.rank()) outgoing_[receiver].push_back(slab);
        shared_rounds_ = std::max(shared_rounds_, ++counts[offer.holder]);
      }
    }
  }

  /// The same on all ranks.
  bool need_backend() const { return shared_rounds_ > 0; }

  void run(Backend& backend, weights::WeightIo* io) {
    const std::vector<Copy>& own = incoming_[group_.rank()];
    for (size_t round = 0; round < std::max(shared_rounds_, own.size()); ++round) {
      std::vector<TensorView> arrived =
          round < shared_rounds_ ? swap_slabs(backend, round) : nothing();
      if (round < own.size()) arrived[group_.rank()] = values_of(own[round]);
      for (int peer = 0; peer < group_.size(); ++peer) {
        if (round >= incoming_[peer].size()) continue;
        const Copy& slab = incoming_[peer][round];
        if (weights::is_fp8_offer(offers_[slab.offer].offer.part.name, dtype_)) {
          io->write_fp8(slab.need, slab.box, arrived[peer]);
        } else {
          io->write(slab.need, slab.box, arrived[peer]);
        }
      }
    }
  }

 private:
  std::vector<TensorView> swap_slabs(Backend& backend, size_t round) {
    std::vector<TensorView> sent = nothing();
    std::vector<TensorView> arrived = nothing();
    for (int peer = 0; peer < group_.size(); ++peer) {
      if (round < outgoing_[peer].size()) sent[peer] = values_of(outgoing_[peer][round]);
      if (peer == group_.rank() || round >= incoming_[peer].size()) continue;
      const Shape& shape = incoming_[peer][round].box.extent;
      comm::Tensor& staging = staging_[peer];
      if (staging.data == nullptr || staging.numel() < shape.numel())
        staging = comm::Tensor::empty(dtype_, shape, backend);
      arrived[peer] = TensorView::contiguous(staging.data, dtype_, shape);
      arrived[peer].device = staging.device;
    }
    backend.all_to_all(arrived, sent);
    return arrived;
  }

  std::vector<TensorView> nothing() const {
    return {outgoing_.size(), TensorView::contiguous(nullptr, dtype_, {0})};
  }

  TensorView values_of(const Copy& slab) const {
    const HeldOffer& held = offers_[slab.offer];
    return slice(held.values, slab.box.relative_to(held.offer.part.box));
  }

  comm::Group& group_;
  std::span<const HeldOffer> offers_;
  Dtype dtype_;
  std::vector<std::vector<Copy>> outgoing_;
  std::vector<std::vector<Copy>> incoming_;
  std::vector<comm::Tensor> staging_;
  size_t shared_rounds_ = 0;
};

}  // namespace

Backend& DeviceRoute::among(comm::Group& holders) {
  if (!groups_.contains(&holders)) groups_.emplace(&holders, holders.sibling("weights", options_));
  return groups_.at(&holders).backend();
}

void exchange_weights(comm::Group& group, DeviceRoute& device_route,
                      std::span<const HeldOffer> offers, const weights::WeightTable& table,
                      weights::WeightIo* io) {
  const auto wanted = all_gather_value(
      group, io != nullptr ? plan_slabs(group, offers, table) : std::vector<Copy>());
  // Codes come last, so that they need not wait for their scales.
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kF16, Dtype::kF32, Dtype::kF64, Dtype::kF8}) {
    Rounds(group, offers, wanted, dtype, /*is_on_device=*/false).run(group.backend(), io);
    Rounds on_devices(group, offers, wanted, dtype, /*is_on_device=*/true);
    Backend& backend = on_devices.need_backend() ? device_route.among(group) : group.backend();
    on_devices.run(backend, io);
    backend.synchronize();
  }
}

}  // namespace lockstep::worker
