#pragma once

#include <span>
#include <vector>

#include "sched/step_plan.h"

namespace lockstep::sched {

/// A square of an image, whose encoding stands in for a run of a prompt's tokens.
struct ImageTile {
  int position = 0;  ///< Of the first of them.
  Hash128 hash;      ///< Equal for tiles with equal pixels only.
};

/// Those of a prompt's tiles, of `tokens` each, that reach into the positions [begin, end).
std::span<const ImageTile> tiles_within(std::span<const ImageTile> tiles, int tokens, int begin,
                                        int end);

/// The slots that hold encoded tiles. A tile is needed only in the steps that compute its tokens,
/// and stays findable for a while after, as a KV block does.
class ImageTilePool {
 public:
  /// Enough slots for any step. A step holds whole tiles, except for the first tile of each chunk
  /// and its own last tile. A slot takes memory only once it is used.
  static int slots_for(int tile_tokens, int max_tokens, int max_sequences);

  ImageTilePool(int tile_tokens, int slots) : tile_tokens_(tile_tokens), slots_(slots, kSpare) {}

  /// Points the chunk's rows of a tile to its slot. Returns whether the plan must encode it first;
  /// the caller then gives the plan's last tile its pixels.
  bool place(const ImageTile& tile, Hash128 key, const Chunk& chunk, StepPlan& plan);
  /// Completes the plan, and lets go of its slots.
  void end_step(StepPlan& plan);
  void clear() { slots_.clear(); }

 private:
  // About two of the largest images, which the next prompts may show after another text.
  static constexpr int kSpare = 32;

  int tile_tokens_;
  BlockPool slots_;
  std::vector<BlockId> in_step_;
};

}  // namespace lockstep::sched
