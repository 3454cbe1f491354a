#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/comm/world.h"
#include "lockstep/export.h"

namespace lockstep::comm {

struct QueueOptions {
  /// How many messages the writer can be ahead of the slowest reader.
  int slots = 6;
  /// A longer message takes several slots in turn. Pages are committed as they are used.
  size_t slot_bytes = size_t{4} << 20;
  /// For an end that waits only for what is due. Its waits then end at the world's timeout, as
  /// those of a collective do.
  bool has_deadline = false;
};

/// One writer, and readers who each get every message in order. By default waits have no deadline
/// while the peers' heartbeats last. A failure of the job gives CommError.
class LOCKSTEP_API MessageQueue {
 public:
  /// Called by the writer and all readers, who are ranks in the world. Any two ranks make the
  /// groups and queues that they share in one order.
  MessageQueue(World& world, int writer, const std::vector<int>& readers, const std::string& name,
               const QueueOptions& options = {});
  MessageQueue(MessageQueue&&) noexcept;
  MessageQueue& operator=(MessageQueue&&) noexcept;
  ~MessageQueue();

  /// Waits while the ring is full. Threads that write at once take turns. Throws CommError, without
  /// failing the job, if this end or a reader has closed.
  void write(std::string_view message);
  /// Waits for the next message. Returns nothing once this end has closed, or the writer has and
  /// all that it wrote has been read.
  std::optional<std::string> read();

  /// Wakes a thread that waits at this end. Never waits for a peer, and may be repeated.
  void close();

  class LOCKSTEP_HIDDEN Impl;

 private:
  friend class Coordinator;
  explicit MessageQueue(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

}  // namespace lockstep::comm
