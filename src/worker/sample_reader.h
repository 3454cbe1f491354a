#pragma once

#include <span>

#include "platform/region.h"
#include "worker/messages.h"

namespace lockstep::worker {

/// The memory that a Sample op writes to, and its way back to the host.
class SampleReader {
 public:
  SampleReader(Platform& platform, int max_rows, int vocab_size);

  op::Sample destination() const { return {results_.start(), logprobs_.start()}; }

  /// Launches a program that ends in that op, and returns the results of this rank's `rows`.
  Samples run(Executable& program, const Batch& batch, std::span<const SampleRow> rows);
  void decommit();

 private:
  Platform& platform_;
  Region results_;
  Region logprobs_;
};

}  // namespace lockstep::worker
