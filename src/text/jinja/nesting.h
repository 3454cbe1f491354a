#pragma once

#include "base/error.h"

namespace lockstep::text::jinja {

inline void require_nesting_within(int depth, int limit) {
  if (depth > limit) fail<InvalidArgument>("nesting exceeds the limit of {} levels", limit);
}

/// One level of recursion. A template must not be able to overflow the stack.
class [[nodiscard]] Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    require_nesting_within(depth + 1, limit);
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace lockstep::text::jinja
