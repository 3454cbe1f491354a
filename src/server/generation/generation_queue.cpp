#include "server/generation/generation_queue.h"

#include <algorithm>

#include "server/generation/footprint.h"
#include "server/http/errors.h"
#include "server/http/request_body.h"

namespace lockstep::server {

void GenerationQueue::add(const ExchangePtr& exchange, std::function<ParsedRequest()> parse) {
  const auto request = std::make_shared<ParsedRequest>();
  const auto parse_and_measure = [request, &engine = services_.engine, make = std::move(parse)] {
    *request = make();
    for (const protocol::Query& query : request->job.queries()) {
      request->bytes_to_run += footprint::to_run(query.request, engine.plan().max_model_len);
      request->bytes_to_submit =
          std::max(request->bytes_to_submit, footprint::to_submit(query.request, engine));
    }
  };
  run_within_budget(services_.workers, exchange, parse_and_measure,
                    [this, request, exchange](const std::exception_ptr& error) {
                      if (error) return exchange->reply(error_reply(error));
                      if (!exchange->is_over()) admit(exchange, std::move(*request));
                    });
}

void GenerationQueue::admit(const ExchangePtr& exchange, ParsedRequest request) {
  int64_t& queued = services_.metrics.queued_samples;
  const int64_t samples = request.job.samples();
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
      std::make_shared<Generation>(services_, exchange, std::move(request), leave);
  generations_[key] = generation;
  generation->start();
}

int GenerationQueue::abort(const std::optional<std::string>& id) {
  int aborted = 0;
  for (const auto& [key, generation] : generations_) aborted += generation->abort(id);
  return aborted;
}

void GenerationQueue::fail_all(const std::exception_ptr& error) {
  for (const auto& [key, generation] : std::map(generations_)) generation->fail(error);
}

void GenerationQueue::tick() {
  for (auto next = generations_.begin(); next != generations_.end();) {
    const std::shared_ptr<Generation> generation = (next++)->second;  // It may leave the map.
    generation->tick();
  }
}

}  // namespace lockstep::server
