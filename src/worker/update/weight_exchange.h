#pragma once

#include <map>
#include <span>

#include "lockstep/comm/group.h"
#include "weights/load/ledger.h"
#include "weights/table/weight_io.h"

namespace lockstep::worker {

/// An offer under the name that it is stored by, with its values if this rank holds it.
struct HeldOffer {
  weights::Offer offer;
  TensorView values;
};

/// The group over which an update's device tensors travel. A communicator takes a device's memory,
/// so it is made when it is first needed and closed with the update.
class DeviceRoute {
 public:
  explicit DeviceRoute(comm::GroupOptions options) : options_(std::move(options)) {}

  /// All of the holders call it.
  Backend& among(comm::Group& holders);
  void close() { groups_.clear(); }

 private:
  comm::GroupOptions options_;
  std::map<const comm::Group*, comm::Group> groups_;
};

/// Writes what the offers have of this rank's weights. All members of the group call it with the
/// same list. Only the overlaps that a rank lacks travel, a slab at a time, so nobody ever holds a
/// whole tensor that it didn't have before. What is on a device stays on devices. A
/// member whose `io` is null only sends.
void exchange_weights(comm::Group& group, DeviceRoute& device_route,
                      std::span<const HeldOffer> offers, const weights::WeightTable& table,
                      weights::WeightIo* io);

}  // namespace lockstep::worker
