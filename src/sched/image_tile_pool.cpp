#include "sched/image_tile_pool.h"

#include <algorithm>

namespace lockstep::sched {

std::span<const ImageTile> tiles_within(std::span<const ImageTile> tiles, int tokens, int begin,
                                        int end) {
  return {std::ranges::upper_bound(tiles, begin - tokens, {}, &ImageTile::position),
          std::ranges::lower_bound(tiles, end, {}, &ImageTile::position)};
}

int ImageTilePool::slots_for(int tile_tokens, int max_tokens, int max_sequences) {
  if (tile_tokens == 0) return 0;
  return std::min(max_tokens / tile_tokens + max_sequences + 1, max_tokens) + kSpare;
}

bool ImageTilePool::place(const ImageTile& tile, Hash128 key, const Chunk& chunk, StepPlan& plan) {
  const std::optional<BlockId> found = slots_.find(key);
  const BlockId slot = found ? *found : slots_.allocate();
  in_step_.push_back(slot);
  if (found) {
    slots_.retain(slot);
  } else {
    slots_.publish(slot, key);
    plan.tiles.push_back({slot, chunk.adapter});
  }

  plan.source_rows.resize(plan.tokens.size(), kNoRow);
  const int end = std::min(tile.position + tile_tokens_, chunk.position + chunk.rows);
  for (int position = std::max(tile.position, chunk.position); position < end; ++position) {
    plan.source_rows[chunk.first_row + position - chunk.position] =
        slot * tile_tokens_ + position - tile.position;
  }
  return !found;
}

// The last to be released is the last to be reused, and may be cut by the step's end.
void ImageTilePool::end_step(StepPlan& plan) {
  if (!in_step_.empty()) plan.source_rows.resize(plan.tokens.size(), kNoRow);
  for (const BlockId slot : in_step_) slots_.release(slot);
  in_step_.clear();
}

}  // namespace lockstep::sched
