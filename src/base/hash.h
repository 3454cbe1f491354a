#pragma once

#include <cstdint>
#include <string_view>

#include "lockstep/plugin/random.h"

namespace lockstep {

struct Hash128 {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Hash128&) const = default;
};

/// XXH3 of some bytes that follow those which hashed to `previous`.
Hash128 hash_bytes(std::string_view bytes, Hash128 previous = {});

}  // namespace lockstep
