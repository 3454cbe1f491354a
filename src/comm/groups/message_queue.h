#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "comm/transport/fabric.h"
#include "comm/world/resource.h"
#include "lockstep/comm/message_queue.h"

namespace lockstep::comm {

/// Member 0 writes into a ring of slots, and a message takes as many as it needs. Near readers read
/// that ring in place. A far reader has a ring of its own, with a receive posted on each free slot.
class MessageQueue::Impl final : public Resource {
 public:
  /// A collective step of the setup.
  Impl(Setup& setup, Fabric::Plan plan, std::string name, const QueueOptions& options);

  void write(std::string_view message);
  std::optional<std::string> read();
  void close(const std::string& reason) override;

 private:
  /// How many slots a member has written or read.
  struct alignas(kFalseSharingRange) Position {
    std::atomic<uint64_t> slots;
  };

  /// The start of a slot.
  struct SlotHeader {
    /// What is left of the message, this slot's part included.
    uint64_t remaining = 0;
  };

  static constexpr int kWriter = 0;
  static constexpr int kTag = 0;

  std::atomic<uint64_t>& position_of(int member) const;
  std::byte* slot(uint64_t position) const;
  void write_slot(std::string_view rest);
  void require_reader(bool present, int reader) const;
  std::optional<std::string> read_message();
  /// Returns false if the writer has closed.
  bool await_slot();
  void free_slot();
  void post_receive();

  std::string name_;
  uint64_t slots_;
  size_t slot_bytes_;
  size_t slot_stride_;
  Channel channel_;
  /// Held during a call.
  std::mutex mutex_;
  std::atomic<bool> closed_ = false;
  std::optional<Fabric> fabric_;
  uint64_t position_ = 0;
  /// How many receives a far reader has posted so far.
  uint64_t posted_ = 0;
};

}  // namespace lockstep::comm
