#pragma once

#include <lockstep/plugin/backend.h>

#include <optional>
#include <span>
#include <string>

namespace lockstep::gpu {

/// Moves bytes between the devices of a group's members, and does nothing else with them.
class Link {
 public:
  /// One for each member. The own one, and any that is empty, is left out on both sides.
  using Messages = std::span<const std::span<std::byte>>;

  virtual ~Link() = default;

  /// Whether exchange() only queues its work, so that a graph can hold it.
  virtual bool is_queued() const = 0;
  virtual void exchange(Messages sent, Messages received) = 0;

  /// These two are called from another thread. After abort() the stream goes on, with wrong bytes.
  virtual std::optional<std::string> failure() { return std::nullopt; }
  virtual void abort() noexcept {}
};

}  // namespace lockstep::gpu
