#pragma once

#include <vector>

#include "lockstep/plugin/batch.h"
#include "sched/block_pool.h"

namespace lockstep::sched {

struct BlockCopy {
  BlockId destination = 0;
  BlockId source = 0;
};

/// All that a rank needs for one step. Ranks keep nothing between steps but the KV cache.
struct StepPlan {
  int32_t block_extent = 0;       ///< The blocks below it need memory.
  std::vector<BlockCopy> copies;  ///< In order, before the model runs.
  std::vector<TokenId> tokens;
  std::vector<Chunk> chunks;
  std::vector<BlockId> block_table;
  std::vector<SampleRow> samples;
  std::vector<SampleRow> hosted_samples;  ///< Those with a logits processor.
  std::vector<LogitAdjustment> adjustments;
  std::vector<TokenId> listed_tokens;
};

}  // namespace lockstep::sched
