#pragma once

#include <span>
#include <vector>

#include "base/cache_kinds.h"
#include "lockstep/plugin/batch.h"
#include "sched/block_pool.h"

namespace lockstep::sched {

struct BlockCopy {
  BlockId destination = 0;
  BlockId source = 0;
};

/// A tile of an image, to be encoded into a slot.
struct ImageTileInput {
  int32_t slot = 0;
  int32_t adapter = kNoAdapter;
  std::vector<uint8_t> pixels;
};

/// All that a rank needs for one step. Ranks keep nothing between steps but their caches, the
/// encoded tiles, the token slots, and the last rows' states for the drafts that follow.
struct StepPlan {
  bool is_draft = false;           ///< A pass of the prediction layer, not a step of the model.
  bool is_mostly_prefill = false;  ///< Only for the profile.
  PerCache<int32_t> extents{};     ///< The blocks below these need memory.
  PerCache<std::vector<BlockCopy>> copies;  ///< In order, before the model runs.
  std::vector<ImageTileInput> tiles;        ///< Likewise.
  std::vector<TokenId> tokens;
  std::vector<Chunk> chunks;
  std::vector<BlockId> block_table;
  /// In a draft pass, each token's row in the previous plan, which has its hidden state. In a step
  /// with images, each token's row among the encoded tiles. Otherwise it is empty.
  std::vector<int32_t> source_rows;
  std::vector<SampleRow> samples;
  std::vector<SampleRow> processor_samples;  ///< Those with a logits processor.
  std::vector<LogitAdjustment> adjustments;
  std::vector<TokenId> listed_tokens;
  std::vector<MaskWord> masks;
  int32_t mask_words = 0;
  /// A mask may depend on a token that is still on its way. So `masks` is left empty until the
  /// step's body has been queued, and is made while that runs.
  bool defers_masks = false;

  bool awaits_masks() const { return defers_masks && mask_words > 0; }

  Chunk add_chunk(std::span<const TokenId> rows, int position, std::span<const BlockId> blocks) {
    chunks.push_back({.first_row = static_cast<int32_t>(tokens.size()),
                      .rows = static_cast<int32_t>(rows.size()),
                      .position = position,
                      .table_offset = static_cast<int32_t>(block_table.size())});
    tokens.insert(tokens.end(), rows.begin(), rows.end());
    block_table.insert(block_table.end(), blocks.begin(), blocks.end());
    return chunks.back();
  }
};

}  // namespace lockstep::sched
