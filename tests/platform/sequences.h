#pragma once

#include <map>

#include "platform/rig.h"

namespace lockstep::conformance {

/// The caches and states of a case, and the steps that a scheduler would make through them. Blocks
/// and slots lie in no order, and hold NaN until they are written and once they are given up.
class Sequences {
 public:
  /// Each pair is a sequence and the number of its new tokens.
  using Step = std::vector<std::pair<int, int>>;

  explicit Sequences(Rig& rig) : rig_(rig) {}

  /// The middle one of three layers.
  KvCache add_cache(const KvShape& shape, int window = 0);
  RecurrentState add_state(int64_t floats);

  void step(const Step& work);
  /// The two share all blocks but the last.
  void fork(int parent, int child);
  /// As after rejected drafts. A state cannot go back.
  void take_back(int number, int tokens) { sequences_[number].length -= tokens; }
  /// The number starts a new sequence, whose slot still holds the old one's state.
  void restart(int number) { sequences_[number] = {}; }

 private:
  static constexpr int kBlocks = 64;
  static constexpr int kSlots = 7;

  struct Sequence {
    int32_t length = 0;
    std::vector<int32_t> blocks;
  };

  // A cache with a window has its blocks under other numbers.
  static int32_t block_in(int window, int32_t block) {
    return window > 0 ? kBlocks - 1 - block : block;
  }
  static int32_t slot_of(int number) { return (3 * number + 2) % kSlots; }

  int32_t new_block() { return ++blocks_taken_ * 27 % kBlocks; }
  int first_live_block(const Sequence& sequence) const;
  void poison_dead_blocks();

  Rig& rig_;
  int window_ = 0;
  std::vector<KvCache> caches_;
  std::vector<std::pair<RecurrentState, size_t>> states_;  // With the bytes of a slot.
  std::map<int, Sequence> sequences_;
  int32_t blocks_taken_ = 0;
};

/// Runs each list of steps on the tested platform, with the program that `record` makes. The last
/// rows, which are that wide, must have the same bits, or be close if the platform promises no
/// more.
void expect_same_last_row(Dtype compute, const std::function<void(Rig&, Sequences&)>& record,
                          int64_t width, const std::vector<std::vector<Sequences::Step>>& jobs);

}  // namespace lockstep::conformance
