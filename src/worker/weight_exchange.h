#pragma once

#include <span>

#include "lockstep/comm/group.h"
#include "weights/ledger.h"
#include "weights/weight_io.h"

namespace lockstep::worker {

/// An offer under the name that it is stored by, with its values if this rank holds it.
struct HeldOffer {
  weights::Offer offer;
  TensorView values;
};

/// Writes what the offers have of this rank's weights. All members of the group call it with the
/// same list. Only the overlaps that a rank lacks travel, a slab at a time, so nobody ever holds a
/// whole tensor that it didn't have before.
void exchange_weights(comm::Group& group, std::span<const HeldOffer> offers,
                      const weights::WeightTable& table, weights::WeightIo& io);

}  // namespace lockstep::worker
