#pragma once

#include <csetjmp>
#include <string>

namespace lockstep::image {

/// libjpeg and libpng report an error to a handler that must not return, and an exception must not
/// pass through C. So the handler jumps back here.
class ErrorTrap {
 public:
  /// False if `calls` ended in spring(). The jump runs no destructors, so `calls` may own nothing.
  template <typename Calls>
  bool run(const Calls& calls) {
    if (setjmp(return_point_) != 0) return false;
    calls();
    return true;
  }

  [[noreturn]] void spring(const char* cause) {
    cause_ = cause;
    std::longjmp(return_point_, 1);
  }

  const std::string& cause() const { return cause_; }

 private:
  std::jmp_buf return_point_{};
  std::string cause_;
};

}  // namespace lockstep::image
