#pragma once

#include <cstdint>

#include "lockstep/comm/group.h"

namespace lockstep::comm {

/// Makes every kind of call `rounds` times, with random shapes, strides, dtypes, dimensions and
/// shares, and throws Error if a result differs in any bit from a serial reference. All members
/// give the same seed, from which each works out what the others hold.
void check_conformance(Group& group, uint64_t seed, int rounds);

}  // namespace lockstep::comm
