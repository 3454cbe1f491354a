#include "server/generation_queue.h"

#include "server/replies/errors.h"

namespace lockstep::server {

void GenerationQueue::add(const ExchangePtr& exchange, std::function<Order()> parse) {
  const auto order = std::make_shared<Order>();
  auto parse_if_wanted = [order, exchange, make = std::move(parse)] {
    if (!exchange->is_over()) *order = make();
  };
  services_.workers.run(std::move(parse_if_wanted),
                        [this, order, exchange](const std::exception_ptr& error) {
                          if (error) return exchange->reply(error_reply(error));
                          if (!exchange->is_over()) admit(exchange, std::move(*order));
                        });
}

void GenerationQueue::admit(const ExchangePtr& exchange, Order order) {
  int64_t& queued = services_.metrics.queued_samples;
  const int64_t samples = order.job.samples();
  const int limit = services_.options.limits.max_queued_requests;
  if (queued + samples > limit) {
    const HttpError full(Status::kTooManyRequests,
                         "the queue has {} requests, and {} more would pass its limit of {} "
                         "(--max-queued-requests)",
                         queued, samples, limit);
    return exchange->reply(error_reply(std::make_exception_ptr(full)));
  }
  queued += samples;
  const uint64_t key = next_key_++;
  const auto leave = [this, &queued, samples, key] {
    queued -= samples;
    generations_.erase(key);
  };
  const auto generation =
      std::make_shared<Generation>(services_, exchange, std::move(order), leave);
  generations_[key] = generation;
  generation->start();
}

int GenerationQueue::abort(const std::optional<std::string>& id) {
  int aborted = 0;
  for (const auto& [key, generation] : generations_) aborted += generation->abort(id);
  return aborted;
}

void GenerationQueue::tick() {
  for (auto next = generations_.begin(); next != generations_.end();) {
    const std::shared_ptr<Generation> generation = (next++)->second;  // It may leave the map.
    generation->tick();
  }
}

}  // namespace lockstep::server
