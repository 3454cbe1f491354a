#pragma once

#include "worker/update/weight_exchange.h"

namespace lockstep::worker {

std::vector<weights::Offer> without_values(std::span<const HeldOffer> held);

/// Reads the values of an update before any of them is written. Each member of the group reads the
/// offers that it holds. All throw if any finds NaN or infinity, and otherwise all fill in the
/// fingerprints that the ledger needs to compare tensors that must be equal.
void inspect_offers(comm::Group& group, std::vector<HeldOffer>& offers,
                    const weights::Ledger& ledger, const weights::WeightTable& table,
                    Platform& platform);

}  // namespace lockstep::worker
