#include "base/hash.h"

#include <xxhash.h>

namespace lockstep {

Hash128 hash_bytes(std::string_view bytes, Hash128 previous) {
  const XXH128_hash_t own = XXH3_128bits(bytes.data(), bytes.size());
  const uint64_t chain[] = {previous.low, previous.high, own.low64, own.high64};
  const XXH128_hash_t chained = XXH3_128bits(chain, sizeof chain);
  return {chained.low64, chained.high64};
}

}  // namespace lockstep
