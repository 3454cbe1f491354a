#pragma once

#include "kernels/device_batch.h"

namespace lockstep::gpu {

/// op::Sample. Each probability becomes an integer, whose sums have no order. Histograms of those
/// find the cuts of top-k and top-p without a sort, and the draw is a prefix sum in id order.
struct Sampling {
  const DeviceBatch* batch = nullptr;
  const RowRange* rows = nullptr;
  Matrix raw;
  Matrix processed;
  Matrix adjusted;  ///< A row for each of sampling_blocks().
  SampleResult* results = nullptr;
  TokenLogprob* logprobs = nullptr;
  const TokenSlot* slots = nullptr;
  Matrix tokens;  ///< Optional.
};

int sampling_blocks(const Driver& driver, int rows);
void sample(Driver& driver, const Sampling& sampling, int rows);

struct TokenKeeping {
  const DeviceBatch* batch = nullptr;
  Matrix tokens;
  TokenSlot* slots = nullptr;
};

void keep_tokens(Driver& driver, const TokenKeeping& keeping, int rows);

}  // namespace lockstep::gpu
