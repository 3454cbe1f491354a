#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/http/exchange.h"
#include "server/protocol/job.h"
#include "server/replies/reply_format.h"
#include "server/services.h"

namespace lockstep::server {

struct Order {
  Job job;
  std::shared_ptr<ReplyFormat> format;
};

/// One request's way through the engine to its reply. For the event loop's thread.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  /// `on_finished` is called once the engine has nothing left of it.
  Generation(Services& services, ExchangePtr exchange, Order order, Task on_finished);

  void start();
  /// Looks whether a pause has ended, or a slow client has caught up.
  void tick();
  /// Aborts the prompts with this id, or all, and returns how many had not ended.
  int abort(const std::optional<std::string>& id);

 private:
  enum class Stage { kSubmitting, kPaused, kRunning, kFinished };

  struct Progress {
    News unsent;
    bool has_begun = false;
    bool has_ended = false;
    bool is_aborted = false;
  };

  void submit();
  void submit_on_worker();
  void on_submitted(bool was_let_in, const std::exception_ptr& error);
  void check_pause();
  void note_failure(const std::exception_ptr& failure);
  void on_output(size_t query, RequestOutput output);
  void measure(Progress& progress, const RequestOutput& output);
  void on_exchange_end();
  void advance();
  std::vector<News> take_news();
  void send_news();
  void conclude();
  void reply_whole();
  void note_usage();

  Services& services_;
  const ExchangePtr exchange_;
  Order order_;
  Task on_finished_;
  Stage stage_ = Stage::kSubmitting;
  std::optional<Deadline> pause_deadline_;
  std::vector<RequestId> ids_;  // The worker's, while it submits.
  std::vector<Progress> progress_;
  std::set<size_t> changed_;  // The queries with unsent output.
  size_t ended_ = 0;
  Usage usage_;
  std::exception_ptr error_;
  bool is_streaming_ = false;
  bool is_printing_ = false;  // Then the format is a printer's.
};

}  // namespace lockstep::server
