#pragma once

#include <functional>

#include "worker/peers/rank_groups.h"
#include "worker/step/model_share.h"
#include "worker/step/sample_reader.h"

namespace lockstep::worker {

/// Changes the adjusted logits of some of a step's processor_samples, from `first` on.
using ProcessLogits = std::function<void(size_t first, const TensorView& logits)>;

/// The head for rows that have a logits processor. The processor is the user's code, and lives in
/// the leader's process. So the ranks send those rows' logits to the first of them, which has them
/// processed and samples them.
class LogitsProcessing {
 public:
  /// The ranks of the last stage make theirs together, and wake them together. It starts awake.
  LogitsProcessing(const ModelShare& share, const CompileOptions& options, Platform& platform,
                   RankGroups& groups);

  /// The most memory that one takes.
  static size_t bytes(const ModelShare& share, const Platform& platform, bool eager);

  /// All ranks call it, and it waits for the platform. The first gets the results.
  Samples run(const sched::StepPlan& plan, const ProcessLogits& process);
  void sleep();
  void wake();

 private:
  std::vector<float> gather_logits(std::span<const SampleRow> rows);
  Samples sample(const sched::StepPlan& plan, size_t first, std::vector<float> logits,
                 const ProcessLogits& process);

  Platform& platform_;
  RankGroups& groups_;
  int64_t vocab_size_;
  Region raw_;
  Region processed_;
  SampleReader reader_;
  CompiledProgram logits_;
  CompiledProgram sampling_;
};

}  // namespace lockstep::worker
