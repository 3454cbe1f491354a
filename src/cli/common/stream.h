#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"
#include "base/os/fd.h"
#include "base/os/outlet.h"

/// Writing to standard output, a pipe or a device, whose reader may be slow or absent.
namespace lockstep::cli {

/// The descriptor that "-", /dev/stdout or /dev/stderr stands for. Opening it by name would lose
/// its offset, and empty a file behind it.
std::optional<int> own_descriptor(const std::string& path);
/// Whether it is one of those, a pipe or a device.
bool is_stream(const std::string& path);

/// Called a few times a second while a reader keeps us waiting. It throws to end the wait.
using Poll = std::function<void()>;
inline void keep_waiting() {}

class Stream {
 public:
  /// "-" is standard output. Waits for a named pipe's reader. Throws InvalidArgument.
  Stream(const std::string& path, const Poll& poll);

  void write(std::string_view text, const Poll& poll);

 private:
  Fd file_;
  Outlet outlet_;
  Deadline next_poll_;
};

void write_report(const std::string& stream, std::string_view text,
                  const Poll& poll = keep_waiting);

}  // namespace lockstep::cli
