#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/generation/generation.h"

namespace lockstep::server {

/// All requests for tokens that are under way. For the event loop's thread.
class GenerationQueue {
 public:
  explicit GenerationQueue(Services& services) : services_(services) {}

  /// Runs `parse` on a worker, and then the request that it returns, if the queue has room.
  void add(const ExchangePtr& exchange, std::function<ParsedRequest()> parse);
  /// Aborts the prompts with this id, or all, and returns how many that were.
  int abort(const std::optional<std::string>& id);
  /// Replies to all with this error, without waiting for the engine.
  void fail_all(const std::exception_ptr& error);
  /// Several times a second.
  void tick();
  bool is_empty() const { return generations_.empty(); }

 private:
  void admit(const ExchangePtr& exchange, ParsedRequest request);

  Services& services_;
  std::map<uint64_t, std::shared_ptr<Generation>> generations_;  // In the order of their arrival.
  uint64_t next_key_ = 0;
};

}  // namespace lockstep::server
