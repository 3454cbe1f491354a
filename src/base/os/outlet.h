#pragma once

#include <string>
#include <string_view>

#include "base/deadline.h"
#include "base/os/fd.h"

namespace lockstep {

/// Writes to a descriptor whose reader may stall, as a pager or a terminal after Ctrl-S does.
class Outlet {
 public:
  /// `fd` must outlive this. Its flags stay as they are, since other programs share them.
  Outlet(int fd, std::string name);

  /// Returns what is left of `bytes` at the deadline. Throws Error.
  std::string_view write_until(std::string_view bytes, Deadline deadline) const;

 private:
  std::string name_;
  Fd reopened_;
  int fd_;
  bool may_block_ = false;
};

/// Writes to standard error, or drops the text if that has long had no room. The next text that
/// gets through says how much is missing.
void print_to_standard_error(std::string_view text);

}  // namespace lockstep
