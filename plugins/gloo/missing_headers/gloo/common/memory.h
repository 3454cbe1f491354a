#pragma once

// Debian's libgloo-dev lacks this header, though those of the TCP transport include it. They need
// only the size of one type, which the library alone constructs and destroys.

#include <memory>

namespace gloo {

template <typename T>
class NonOwningPtr;

template <typename T>
class WeakNonOwningPtr {
  std::weak_ptr<T> target_;
};

}  // namespace gloo
