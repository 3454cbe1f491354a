#include "sched/moving.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

namespace lockstep::sched {
namespace {

// The estimates are rough, and the messages take a step or two.
constexpr double kLeastShareSaved = 0.15;
constexpr double kLeastTimeSaved = 8;
// A vision encoder has about this many patches in a tile.
constexpr int kRowsPerTile = 1024;

// What is left to do for some samples.
struct Work {
  double steps = 0;
  double rows = 0;
  double kv_tokens = 0;

  Work operator+(const Work& more) const {
    return {std::max(steps, more.steps), rows + more.rows, kv_tokens + more.kv_tokens};
  }

  double time(const MoveRules& rules, int replicas = 1) const {
    const double rows_at_once = std::min<double>(rules.costs.free_rows, rules.max_sequences);
    return std::max(steps, rows / rows_at_once / replicas) +
           kv_tokens * rules.costs.kv_token / replicas;
  }
};

struct Candidate {
  const Progress* sample;
  double own_tokens;  // With its share of the prompt, whose KV the request's samples read together.

  Work work() const {
    const double left = sample->remaining;
    return {left, left, left * (own_tokens + left / 2)};
  }

  double merit() const { return sample->may_move ? sample->remaining / own_tokens : -1; }
};

// Those come first that have the most to do for the least that must be computed again.
std::vector<Candidate> rank_candidates(std::span<const Progress> samples) {
  std::map<RequestId, double> siblings;
  for (const Progress& sample : samples) ++siblings[sample.request];
  std::vector<Candidate> candidates;
  candidates.reserve(samples.size());
  for (const Progress& sample : samples)
    candidates.push_back({&sample, sample.generated + sample.prompt / siblings[sample.request]});
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::merit);
  return candidates;
}

double time_to_recompute(const Progress& sample, bool has_prompt, const StepCosts& costs) {
  const double begin = has_prompt ? sample.prompt : 0;
  const double end = sample.prompt + sample.generated;
  const double attention = (begin + end) / 2 * costs.kv_token * costs.heads_per_kv;
  const double image_rows = has_prompt ? 0 : sample.tiles * kRowsPerTile;
  return ((end - begin) * (1 + attention) + image_rows) / costs.free_rows;
}

// Samples tend to outlast the guess, and a split lasts until a replica is idle again. So among the
// splits that pay, the choice gives the time of recomputing only this weight.
double weight_of_recomputing(const Progress& sample) {
  constexpr double kLeast = 0.25;
  return std::max(kLeast, static_cast<double>(sample.remaining) / sample.most_remaining);
}

}  // namespace

int expect_remaining(const SamplingParams& params, int generated, int token_limit) {
  const bool may_stop = !params.ignore_eos || !params.stop.empty() ||
                        !params.stop_token_ids.empty() || params.structured_outputs.is_set();
  const int64_t length =
      may_stop ? std::max<int64_t>(int64_t{3} * generated, params.min_tokens) : token_limit;
  return static_cast<int>(std::min<int64_t>(length, token_limit)) - generated;
}

std::vector<Progress> choose_moves(std::span<const Progress> samples, const MoveRules& rules) {
  const std::vector<Candidate> candidates = rank_candidates(samples);
  std::vector<Work> kept(candidates.size() + 1);  // By the number that move.
  for (size_t i = candidates.size(); i-- > 0;) kept[i] = kept[i + 1] + candidates[i].work();

  const double unmoved = kept[0].time(rules);
  const double pays_below = std::min(unmoved * (1 - kLeastShareSaved), unmoved - kLeastTimeSaved);
  double best = pays_below;
  size_t count = 0;
  Work moved;
  double recomputing = 0;
  double weighted = 0;
  std::set<RequestId> prompts;
  for (size_t i = 0; i + 1 < candidates.size() && candidates[i].sample->may_move; ++i) {
    const Progress& sample = *candidates[i].sample;
    const bool has_prompt = !prompts.insert(sample.request).second && rules.shares_prompts;
    const double own = time_to_recompute(sample, has_prompt, rules.costs);
    recomputing += own;
    weighted += own * weight_of_recomputing(sample);
    moved = moved + candidates[i].work();
    if (recomputing + moved.time(rules) >= pays_below) break;
    const double time =
        std::max(weighted + moved.time(rules), kept[i + 1].time(rules, rules.idle_replicas));
    if (time >= best) continue;
    best = time;
    count = i + 1;
  }
  std::vector<Progress> chosen(count);
  for (size_t i = 0; i < count; ++i) chosen[i] = *candidates[i].sample;
  return chosen;
}

}  // namespace lockstep::sched
