#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "comm/transport/fabric.h"

namespace lockstep::comm {

/// What a party says about its call in every round.
struct Stamp {
  /// Equal on all parties.
  uint64_t signature = 0;
  /// The fingerprints of what it sends, less those of what it expects. They add up to zero.
  uint64_t balance = 0;
};

/// Some members of a group who exchange bytes in rounds. In each round every party fills its
/// outbox, publishes it, and then hears every other party.
///
/// A party has two outboxes and uses them in turn. It has heard everybody's round n before it
/// writes round n + 1, so all have finished reading round n - 1, and no acknowledgement is needed.
/// Near parties read an outbox in place. Far ones are sent their part of it.
class Lane {
 public:
  struct Party {
    int member = 0;
    /// Its two outboxes if it is near, and else room for what it sends.
    std::byte* memory = nullptr;
  };

  /// Whether all parties get the same bytes, or each its own section of the outbox.
  enum class Layout { kCommon, kSections };

  struct Round {
    /// Whether the stamps fit together. All parties come to the same conclusion.
    bool in_step = true;
    /// Whether any party needs a further round.
    bool more = false;
  };

  static constexpr size_t kHeaderBytes = 64;

  Lane(Fabric& fabric, std::vector<Party> parties, size_t outbox_bytes, int tag);

  int size() const { return static_cast<int>(parties_.size()); }
  /// This rank's place among the parties.
  int self() const { return self_; }
  int member(int party) const { return parties_[party].member; }
  /// How many bytes one party can send another in a round.
  size_t capacity(Layout layout) const {
    return (layout == Layout::kCommon ? outbox_bytes_ : section_bytes_) - kHeaderBytes;
  }

  /// Where to put the next round's bytes for a party.
  std::byte* outbox(Layout layout, int party) const {
    return box(self_, round_ + 1) + offset(layout, party) + kHeaderBytes;
  }
  /// `lengths` has the number of bytes for each party.
  void publish(const Stamp& stamp, bool more, Layout layout, std::span<const size_t> lengths);
  Round collect();
  /// What a party sent in the round that was collected last.
  const std::byte* inbox(Layout layout, int party) const {
    if (!fabric_.is_near(member(party))) return parties_[party].memory + kHeaderBytes;
    return box(party, round_) + offset(layout, self_) + kHeaderBytes;
  }

 private:
  struct Header {
    std::atomic<uint32_t> round;
    uint32_t more;
    Stamp stamp;
  };

  std::byte* box(int party, uint32_t round) const {
    return parties_[party].memory + round % 2 * outbox_bytes_;
  }
  size_t offset(Layout layout, int party) const {
    return layout == Layout::kCommon ? 0 : party * section_bytes_;
  }
  void write_header(std::byte* at, const Stamp& stamp, bool more) const;
  const Header& hear(Channel::Wait& wait, int party);
  void require_presence(bool present, int party) const;

  Fabric& fabric_;
  std::vector<Party> parties_;
  int self_ = 0;
  size_t outbox_bytes_;
  size_t section_bytes_;
  int tag_;
  uint32_t round_ = 0;
  // Copies of what was published, since the header's cache line may have moved to another core.
  Stamp stamp_;
  bool more_ = false;
};

}  // namespace lockstep::comm
