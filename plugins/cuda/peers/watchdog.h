#pragma once

#include <future>

#include "runtime/stream.h"

namespace lockstep::gpu {

/// Owns a link, and makes sure that no wait for the stream outlasts the timeout or an abort.
///
/// A stream that waits for a peer goes on only once the link is aborted, which blocks, and the
/// host's thread may be stuck in the driver by then. So a thread of its own does that.
class Watchdog final : public Stream::Dependency {
 public:
  Watchdog(std::shared_ptr<Stream> stream, std::unique_ptr<Link> link, BackendRequest request);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() override;

  void exchange(Link::Messages sent, Link::Messages received);
  void abort() noexcept;

  void check() const override;
  bool allows_graphs() const override;

 private:
  class State;

  std::shared_ptr<Stream> stream_;
  std::shared_ptr<State> state_;
  std::future<void> ended_;
};

}  // namespace lockstep::gpu
