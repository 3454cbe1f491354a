#pragma once

#include <span>

#include "platform/region.h"
#include "worker/peers/messages.h"
#include "worker/step/compiled_program.h"

namespace lockstep::worker {

/// The memory that a Sample op writes to, and its way back to the host.
class SampleReader {
 public:
  /// Where one launch's results lie: a SampleResult for each row, and then the log-probabilities.
  struct Layout {
    Layout(const PlatformTraits& traits, int most_rows, int vocab_size);

    size_t bytes() const { return logprobs_offset + sizeof(TokenLogprob) * logprobs_room; }

    size_t rows;
    size_t logprobs_room;
    size_t logprobs_offset;
  };

  /// The results of one launch, on their way.
  struct Pending {
    std::unique_ptr<Download> download;  ///< Null if this rank has no rows.
    size_t rows = 0;
    size_t logprobs = 0;
  };

  SampleReader(Platform& platform, const Layout& layout)
      : platform_(platform),
        layout_(layout),
        memory_(platform, MemoryTag::kScratch, layout.bytes()) {}

  op::Sample destination() const {
    return {memory_.start(), memory_.start() + layout_.logprobs_offset};
  }
  Region& memory() { return memory_; }

  /// As many of the first rows as one launch has room for.
  std::span<const SampleRow> next_launch(std::span<const SampleRow> rows) const;
  /// Launches a program that ends in that op, and starts to download this rank's `rows`.
  Pending launch(CompiledProgram& program, const Batch& batch, std::span<const SampleRow> rows);
  Samples wait(const Pending& pending) const;

 private:
  Platform& platform_;
  Layout layout_;
  Region memory_;
};

}  // namespace lockstep::worker
