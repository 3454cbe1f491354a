#pragma once

#include <unistd.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>

/// The making of a TCP connection between two members, into which nobody else can step. The
/// listener's invitation holds a random ticket, and travels over the job's authenticated links.
namespace lockstep::gloo_plugin {

/// Owns a file descriptor.
class Descriptor {
 public:
  /// Throws std::system_error, with errno and `what`, if `fd` is negative.
  Descriptor(int fd, const char* what);
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

using Ticket = std::array<char, 16>;

class Listener {
 public:
  /// On a free port of that numeric IP address.
  explicit Listener(const std::string& address);

  /// What the one caller needs.
  std::string invitation() const;
  /// Waits for the caller with the ticket, and drops all others. Throws once `cancel` is readable.
  Descriptor accept(const Descriptor& cancel) const;

 private:
  Descriptor socket_;
  Ticket ticket_{};
};

/// Throws once `cancel` is readable.
Descriptor call(std::string_view invitation, const Descriptor& cancel);

}  // namespace lockstep::gloo_plugin
