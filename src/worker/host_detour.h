#pragma once

#include <functional>
#include <memory>

#include "lockstep/comm/coordinator.h"
#include "worker/model_share.h"
#include "worker/sample_reader.h"

namespace lockstep::worker {

/// Changes the adjusted logits of some of a step's hosted samples, from `first` on.
using ProcessLogits = std::function<void(size_t first, const TensorView& logits)>;

/// The head for rows with a logits processor: it breaks to the host before sampling. Their logits
/// go to the leader, whose process holds the processor, and are sampled there.
class HostDetour {
 public:
  HostDetour(const ModelShare& share, const CompileOptions& options, Platform& platform,
             comm::Coordinator& tp);

  /// All ranks call it. The leader gets the results.
  Samples run(const sched::StepPlan& plan, const ProcessLogits& process);

 private:
  static constexpr int kRows = 16;

  std::vector<float> gather_logits(std::span<const SampleRow> rows);
  Samples sample(const sched::StepPlan& plan, size_t first, std::vector<float> logits,
                 const ProcessLogits& process);

  Platform& platform_;
  comm::Coordinator& tp_;
  int64_t vocab_size_;
  Region raw_;
  Region processed_;
  SampleReader reader_;
  std::unique_ptr<Executable> logits_;
  std::unique_ptr<Executable> sampling_;
};

}  // namespace lockstep::worker
