#pragma once

#include <cstdint>

namespace lockstep {

/// What layers keep of a sequence. Each kind has a pool of its own, whose blocks hold all layers of
/// that kind.
enum class CacheKind : uint8_t {
  kFull,    ///< Keys and values that every later token reads.
  kWindow,  ///< Those that only the next tokens read.
  kState,   ///< A recurrent state. One block holds it, whatever the sequence's length.
};

inline constexpr CacheKind kCacheKinds[] = {CacheKind::kFull, CacheKind::kWindow,
                                            CacheKind::kState};

template <typename T>
struct PerCache {
  T full;
  T window;
  T state;

  T& operator[](CacheKind kind) { return pick(*this, kind); }
  const T& operator[](CacheKind kind) const { return pick(*this, kind); }

  static auto& pick(auto& self, CacheKind kind) {
    if (kind == CacheKind::kFull) return self.full;
    return kind == CacheKind::kWindow ? self.window : self.state;
  }
};

}  // namespace lockstep
