#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "protocol/requests/job.h"
#include "server/generation/reply_writer.h"
#include "server/http/exchange.h"
#include "server/state/services.h"

namespace lockstep::server {

struct ParsedRequest {
  protocol::Job job;
  std::shared_ptr<protocol::ReplyFormat> format;
  int64_t bytes_to_run = 0;  ///< See footprint.h for these two.
  int64_t bytes_to_submit = 0;
  /// If it is aborted while it waits for a pause to end, it gets empty samples and not an error.
  /// Its prompts must be tokens.
  bool may_end_unsubmitted = false;
};

/// One request's way through the engine. For the event loop's thread.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  /// `on_finished` is called once the engine has nothing left of it.
  Generation(Services& services, ExchangePtr exchange, ParsedRequest request, Task on_finished);

  void start();
  /// Looks whether a pause has ended.
  void tick();
  /// Aborts the prompts with this id, or all, and returns how many had not ended.
  int abort(const std::optional<std::string>& id);
  /// Replies with this error now, whatever the engine still does.
  void fail(const std::exception_ptr& error);

 private:
  enum class Stage { kSubmitting, kPaused, kRunning, kFinished };

  struct Progress {
    double seconds = 0;  ///< Of its latest output.
    int64_t prompt_tokens = 0;
    int64_t engine_bytes = 0;
    bool has_begun = false;
    bool has_ended = false;
    bool is_aborted = false;
  };

  void reserve_and_submit();
  void submit(const LeasePtr& memory);
  void submit_on_worker();
  void on_submitted(const std::exception_ptr& error);
  void wait_for_resume();
  void end_unsubmitted();
  void on_output(size_t query, RequestOutput output);
  void measure(Progress& progress, const RequestOutput& output);
  void count_engine_memory(Progress& progress, const RequestOutput& output);
  void on_exchange_end();
  void finish_if_ended();
  void note_usage();

  Services& services_;
  const ExchangePtr exchange_;
  ParsedRequest request_;
  Task on_finished_;
  const std::shared_ptr<ReplyWriter> writer_;
  const LeasePtr memory_;  // Of the job, and of what the engine keeps.
  Stage stage_ = Stage::kSubmitting;
  std::optional<Deadline> pause_deadline_;
  std::vector<RequestId> ids_;  // The worker's, while it submits.
  std::vector<Progress> progress_;
  size_t ended_ = 0;
  protocol::Usage usage_;
};

}  // namespace lockstep::server
