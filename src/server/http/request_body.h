#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/http/event_loop.h"
#include "server/http/exchange.h"

namespace lockstep::server {

/// A request's whole body, with the memory to parse it.
struct Body {
  std::string text;
  std::vector<LeasePtr> memory;
};

using BodyPtr = std::shared_ptr<Body>;
using OnBody = std::function<void(const BodyPtr&, const std::exception_ptr& error)>;

/// Waits for the memory, and then reads the body. Gives an error if that is longer than the limit,
/// broken or too slow.
void read_body(const ExchangePtr& exchange, int64_t limit, OnBody done);

/// Runs `work` unless the client has left. If it finds that it needs more memory than it was
/// allowed (Exchange::require_memory), it is run again once that is free.
void run_within_budget(Executor& executor, const ExchangePtr& exchange, const Task& work,
                       const Executor::Done& done);

}  // namespace lockstep::server
