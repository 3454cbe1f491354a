#include "server/http/worker_pool.h"

namespace lockstep::server {

WorkerPool::WorkerPool(EventLoop& loop, int threads) : loop_(loop) {
  threads_.reserve(threads);
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
}

WorkerPool::~WorkerPool() { items_.close(); }

void WorkerPool::run(Task work, Done done) {
  ++unfinished_;
  items_.push({std::move(work), std::move(done)});
}

void WorkerPool::serve() {
  while (std::optional<Item> item = items_.pop()) {
    std::exception_ptr error;
    try {
      item->work();
    } catch (...) {
      error = std::current_exception();
    }
    loop_.post([this, finished = std::move(*item), error] {
      --unfinished_;
      finished.done(error);
    });
  }
}

}  // namespace lockstep::server
