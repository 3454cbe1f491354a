#pragma once

#include <deque>
#include <future>
#include <optional>

#include "base/mailbox.h"
#include "lockstep/comm/message_queue.h"
#include "worker/leader/stage.h"

namespace lockstep::worker {

/// A replica's stages, of which there may be one. The leader, which is the first stage's first
/// rank, makes the calls below, and the first ranks of the later stages serve().
///
/// Plans go from the leader straight to each stage, activations from stage to stage, and results
/// back to the leader. That is a ring of waits. It never closes, since a thread of the leader takes
/// the results as they come, also while the leader waits for the next stage to take a step.
class Pipeline {
 public:
  /// The `firsts` of all stages construct theirs together.
  Pipeline(comm::World& world, const std::vector<int>& firsts, Stage& own);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// Runs or queues the leader's own stage, and sets the others going.
  ModelRunner::Ticket submit(const sched::StepPlan& plan, const ProcessLogits& process = {},
                             const AwaitMasks& await_masks = {});
  /// Waits until the oldest step has left the last stage. If that is not the leader's, it is this
  /// call that processes logits. The stage waits for it, so it must come before the next submit().
  Samples collect(ModelRunner::Ticket ticket, const ProcessLogits& process = {});
  /// For when no step is in flight.
  Status execute(const Control& control);
  /// Of all stages, as of the last step that was collected.
  ExpertStats expert_stats();
  void close();

  /// Returns once the leader has closed.
  void serve();

 private:
  void listen();
  StageResult await_result(const ProcessLogits& process);
  void have_processed(size_t first, const TensorView& logits);

  Stage& own_;
  std::optional<comm::MessageQueue> orders_;
  std::deque<comm::MessageQueue> results_;       // The leader has all stages', and a stage its own.
  std::optional<comm::MessageQueue> processed_;  // Logits, for the last stage.
  std::vector<ExpertStats> later_experts_;
  Mailbox<Collect> due_;  // One for each step whose results the listener has yet to read.
  Mailbox<StageMessage> arrived_;
  std::future<void> listener_;  // Last, since its end waits for the thread.
};

}  // namespace lockstep::worker
