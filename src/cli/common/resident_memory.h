#pragma once

#include <cstdint>

namespace lockstep::cli {

/// The sum of the peaks of this process and its children. Shared pages count once in each.
int64_t peak_resident_bytes();

}  // namespace lockstep::cli
