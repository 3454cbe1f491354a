#include "cli/bench/workload_runner.h"

#include <algorithm>

#include "base/mailbox.h"
#include "cli/bench/rates.h"
#include "cli/common/stopwatch.h"

namespace lockstep::cli {
namespace {

SamplingParams bench_params(int samples, int new_tokens) {
  return {.n = samples,
          .temperature = 0.8,
          .top_p = 0.95,
          .max_tokens = new_tokens,
          .ignore_eos = true};
}

// The callbacks only take notes: waking the caller at each token would disturb the ranks.
struct Deliveries {
  struct End {
    size_t stream;
    RequestOutput output;
  };

  explicit Deliveries(size_t count) : streams(count) {}

  void note(size_t index, RequestOutput output) {
    std::vector<Arrival>& stream = streams[index];
    int64_t tokens = stream.empty() ? 0 : stream.back().tokens;
    for (const CompletionOutput& sample : output.outputs) tokens += std::ssize(sample.token_ids);
    if (tokens > 0) stream.push_back({clock.seconds(), tokens});
    if (output.status != RequestStatus::kRunning) ends.push({index, std::move(output)});
  }

  double last_seconds() const {
    double seconds = 0;
    for (const std::vector<Arrival>& stream : streams)
      seconds = std::max(seconds, stream.back().seconds);
    return seconds;
  }

  Stopwatch clock;
  std::vector<std::vector<Arrival>> streams;
  Mailbox<End> ends;
};

}  // namespace

WorkloadRunner::WorkloadRunner(Engine& engine, const Workload& work, std::mt19937_64& random)
    : engine_(engine), work_(work), random_(random) {
  if (!work_.is_primed) return;
  primed_prompts_ = draw_prompts();
  for (const Tokens& prompt : primed_prompts_)
    engine_.submit({prompt, bench_params(1, 1)}).collect();
}

WorkloadRunner::Timing WorkloadRunner::run() {
  // Each run then uses the memory that the one before has touched.
  if (!work_.is_primed) engine_.reset_prefix_cache();
  std::vector<Request> requests = first_requests();
  std::vector<int> turns_left(requests.size(), work_.turns);
  const auto deliveries = std::make_shared<Deliveries>(requests.size());
  const auto submit = [&](size_t i) {
    engine_.submit(requests[i], [deliveries, i](RequestOutput output) {
      deliveries->note(i, std::move(output));
    });
  };
  for (size_t i = 0; i < requests.size(); ++i) submit(i);
  for (size_t ended = 0; ended < requests.size() * work_.turns; ++ended) {
    const auto [i, output] = deliveries->ends.pop().value();
    if (output.status != RequestStatus::kFinished) throw EngineError(output.error);
    if (--turns_left[i] == 0) continue;
    Tokens& prompt = std::get<Tokens>(requests[i].prompt);
    const Tokens& reply = output.outputs.front().token_ids;
    prompt.insert(prompt.end(), reply.begin(), reply.end());
    prompt = extended(std::move(prompt), work_.prompt_tokens);
    submit(i);
  }
  const double seconds = deliveries->last_seconds();
  if (work_.measure == Measure::kDecoding) return {seconds, joint_decode_rate(deliveries->streams)};
  return {seconds, static_cast<double>(work_.counted_tokens()) / seconds};
}

WorkloadRunner::Tokens WorkloadRunner::extended(Tokens tokens, int count) {
  std::uniform_int_distribution<TokenId> any_token(0, engine_.plan().vocab_size - 1);
  for (int i = 0; i < count; ++i) tokens.push_back(any_token(random_));
  return tokens;
}

std::vector<WorkloadRunner::Tokens> WorkloadRunner::draw_prompts() {
  const Tokens system_prompt = extended({}, work_.system_tokens);
  std::vector<Tokens> prompts(work_.prompts);
  for (Tokens& prompt : prompts) prompt = extended(system_prompt, work_.prompt_tokens);
  return prompts;
}

// A request has one length, so uneven samples are requests that share through the prefix cache.
std::vector<Request> WorkloadRunner::first_requests() {
  const std::vector<Tokens> prompts = work_.is_primed ? primed_prompts_ : draw_prompts();
  const std::vector<int> lengths = work_.lengths();
  const int samples = work_.median_tokens > 0 ? 1 : work_.samples;
  std::vector<Request> requests;
  for (int stream = 0; stream < work_.streams(); stream += samples) {
    requests.push_back({prompts[stream / work_.samples], bench_params(samples, lengths[stream]),
                        work_.measure == Measure::kDecoding});
  }
  return requests;
}

}  // namespace lockstep::cli
