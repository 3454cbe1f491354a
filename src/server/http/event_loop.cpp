#include "server/http/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace lockstep::server {

EventLoop::EventLoop() : context_(std::make_unique<boost::asio::io_context>(/*threads*/ 1)) {}
EventLoop::~EventLoop() = default;

void EventLoop::post(Task task) { boost::asio::post(*context_, std::move(task)); }

void EventLoop::run(std::chrono::milliseconds period, const std::function<bool()>& tick) {
  const auto never_idle = boost::asio::make_work_guard(*context_);
  while (tick()) context_->run_for(period);
}

WorkerPool::WorkerPool(EventLoop& loop, int threads)
    : loop_(loop), threads_(std::make_unique<boost::asio::thread_pool>(threads)) {}

WorkerPool::~WorkerPool() { threads_->join(); }

void WorkerPool::run(Task work, Done done) {
  ++unfinished_;
  boost::asio::post(*threads_, [this, task = std::move(work), on_done = std::move(done)]() mutable {
    std::exception_ptr error;
    try {
      task();
    } catch (...) {
      error = std::current_exception();
    }
    // The task goes along, because what it has captured may only be destroyed on the loop.
    loop_.post([this, finished = std::move(task), reply = std::move(on_done), error] {
      --unfinished_;
      reply(error);
    });
  });
}

}  // namespace lockstep::server
