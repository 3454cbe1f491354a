#pragma once

#include <future>
#include <map>

#include "base/mailbox.h"
#include "grammar/compiler.h"
#include "sched/scheduler.h"

/// What a replica's leader does for requests with constraints.
namespace lockstep::worker {

/// The masks that a step has deferred. All earlier steps must have been committed.
std::vector<MaskWord> write_deferred_masks(const sched::ScheduledStep& step);

/// Compiles the constraints that come from another process, while the replica goes on stepping.
class BackgroundCompiler {
 public:
  struct Result {
    RequestId id = 0;
    std::shared_ptr<const sched::TokenFilter> filter;  ///< Null if there is an error.
    std::string error;
  };

  BackgroundCompiler(std::shared_ptr<const text::Tokenizer> tokenizer, int vocab_size)
      : compiler_(std::move(tokenizer), vocab_size) {}

  /// Another thread calls `wake` once take() has the result.
  void start(RequestId id, SamplingParams params, std::function<void()> wake);
  std::optional<Result> take();

 private:
  grammar::Compiler compiler_;
  Mailbox<Result> results_;
  std::map<RequestId, std::future<void>> running_;  // Last, since their end waits for them.
};

}  // namespace lockstep::worker
