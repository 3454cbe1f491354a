#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "protocol/replies/reply_format.h"
#include "server/http/exchange.h"
#include "server/state/services.h"

namespace lockstep::server {

/// Gathers one request's outputs, and prints them a piece at a time as the client takes them. So a
/// reply that waits to be read never exists as a whole. For the event loop's thread.
class ReplyWriter : public std::enable_shared_from_this<ReplyWriter> {
 public:
  ReplyWriter(WorkerPool& printers, ExchangePtr exchange,
              std::shared_ptr<protocol::ReplyFormat> format, bool is_stream);

  /// Once the engine has taken the request. A stream may begin.
  void start(int64_t samples);
  void add(protocol::News news);
  /// All outputs have been added.
  void finish(const protocol::Usage& usage);
  /// Drops the outputs and ends the reply with this error, unless it has ended.
  void fail(const std::exception_ptr& error);

 private:
  /// One sample's news.
  struct Item {
    protocol::News news;
    int64_t printing_bytes = 0;
  };

  /// A printer's, while it works.
  struct Batch {
    std::deque<Item> items;
    std::string text;
    int64_t printed_bytes = 0;  ///< What the items that have left it took.
  };

  void advance();
  void fill_batch();
  int64_t printing_bytes(size_t query, const CompletionOutput& sample);
  int64_t bytes_for_next_piece() const;
  void print_piece(const LeasePtr& memory);
  void print_on_worker();
  void on_printed(const std::exception_ptr& error);
  void send(std::string text, bool is_last);
  void drop_outputs();

  WorkerPool& printers_;
  const ExchangePtr exchange_;
  const std::shared_ptr<protocol::ReplyFormat> format_;
  const bool is_stream_;
  const LeasePtr memory_;
  std::map<size_t, protocol::News> unsent_;  // By query.
  Batch batch_;
  std::map<size_t, int64_t> prompt_printing_bytes_;
  std::map<std::pair<size_t, int>, int64_t> repeated_printing_bytes_;  // By query and sample.
  std::optional<protocol::Usage> usage_;
  bool has_begun_ = false;   // The reply's head has gone out.
  bool is_waiting_ = false;  // For the client, or for memory.
  bool is_printing_ = false;
  bool has_ended_ = false;
};

}  // namespace lockstep::server
