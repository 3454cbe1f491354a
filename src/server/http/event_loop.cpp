#include "server/http/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>

namespace lockstep::server {

EventLoop::EventLoop() : context_(std::make_unique<boost::asio::io_context>(/*threads*/ 1)) {}
EventLoop::~EventLoop() = default;

void EventLoop::post(Task task) { boost::asio::post(*context_, std::move(task)); }

void EventLoop::run(std::chrono::milliseconds period, const std::function<bool()>& tick) {
  const auto never_idle = boost::asio::make_work_guard(*context_);
  while (tick()) context_->run_for(period);
}

}  // namespace lockstep::server
