#include <lockstep/plugin/scalar_math.h>

#include "kernels/logit_search.h"
#include "kernels/sampler.h"

namespace lockstep::gpu {
namespace {

// The mass of the likeliest token. 2^23 such tokens still fit a sum.
constexpr float kFullMass = 0x1p40F;

// The whole block calls each function from here on, and all its threads get the result.
struct Distribution : Logits {
  float factor = 1;
  Cut cut = {};
  float least_weight = 0;
  uint64_t total = 0;
  bool hides_impossible = false;

  // Rounded up, so that every token with any weight can be drawn.
  LOCKSTEP_DEVICE uint64_t mass(int token, float logit) const {
    const float weight = rough_two_to_the((logit - largest) * factor * kLog2E);
    const bool is_kept = cut.includes(token, logit) && weight >= least_weight;
    return static_cast<uint64_t>(ceilf(is_kept ? weight * kFullMass : 0));
  }

  LOCKSTEP_DEVICE float visible_logit(int token) const {
    return hides_impossible && mass(token, values[token]) == 0 ? -INFINITY : values[token];
  }

  LOCKSTEP_DEVICE void weigh() {
    total = add_up(values, count, [this](int token, float logit) { return mass(token, logit); });
  }

  LOCKSTEP_DEVICE void truncate_and_weigh(const SampleRow& row) {
    if (row.top_k > 0 && row.top_k < count) cut = find_best(*this, row.top_k);
    least_weight = row.min_p;
    hides_impossible = true;
    if (row.top_p >= 1) return weigh();
    const auto share_of = [&](uint64_t all) {
      const auto share = static_cast<uint64_t>(ceil(row.top_p * static_cast<double>(all)));
      return lesser(greater(share, uint64_t{1}), all);
    };
    cut = find_cut(*this, [this](int token, float logit) { return mass(token, logit); }, share_of);
    total = cut.measure;
  }

  LOCKSTEP_DEVICE int draw(double uniform) const {
    uint64_t place = lesser(static_cast<uint64_t>(uniform * static_cast<double>(total)), total - 1);
    return locate(count, place, [this](int token) { return mass(token, values[token]); });
  }

  LOCKSTEP_DEVICE int best() const {
    uint64_t place = 0;
    return locate(count, place, [this](int token) { return uint64_t{values[token] == largest}; });
  }

  LOCKSTEP_DEVICE double log_total() const {
    return natural_log(static_cast<double>(total) / kFullMass);
  }

  LOCKSTEP_DEVICE float logprob(float logit, double log_total) const {
    if (logit == -INFINITY) return -INFINITY;
    const double scaled = (double{logit} - largest) * factor;
    return static_cast<float>(greater<double>(scaled - log_total, -FLT_MAX));
  }
};

// Puts the list that is reported, which holds logits so far, best first: a bitonic network.
LOCKSTEP_DEVICE void order_list(TokenLogprob* list, int count) {
  const auto standing = [](TokenLogprob x) { return standing_of(order_of(x.logprob), x.token); };
  for (int size = 2; size / 2 < count; size *= 2) {
    for (int step = size / 2; step > 0; step /= 2) {
      for (int i = thread_index(); i < count; i += thread_count()) {
        const int other = i ^ (2 * step == size ? size - 1 : step);
        if (other < i || other >= count) continue;
        const TokenLogprob first = list[i];
        const TokenLogprob second = list[other];
        if (standing(first) > standing(second)) continue;
        list[i] = second;
        list[other] = first;
      }
      sync_block();
    }
  }
}

LOCKSTEP_DEVICE int list_best(const Distribution& d, int wanted, double log_total,
                              TokenLogprob* list) {
  uint32_t& found = shared_memory<SearchShared>().found;
  const Cut best = find_best(d, wanted);
  if (thread_index() == 0) found = 0;
  sync_block();
  for (int token = thread_index(); token < d.count; token += thread_count()) {
    if (!best.includes(token, d.values[token])) continue;
    const float logit = d.visible_logit(token);
    if (logit != -INFINITY) list[atomic_add(&found, 1)] = {token, logit};
  }
  sync_block();
  const auto count = static_cast<int>(found);
  order_list(list, count);
  for (int i = thread_index(); i < count; i += thread_count())
    list[i].logprob = d.logprob(list[i].logprob, log_total);
  return count;
}

LOCKSTEP_DEVICE void report(const Distribution& d, const SampleRow& row, const TokenId* listed,
                            SampleResult& result, TokenLogprob* room) {
  const double log_total = d.log_total();
  const float chosen = d.values[result.token];
  result.logprob = d.logprob(chosen, log_total);
  const auto is_better = [&](int, float logit) { return uint64_t{logit > chosen}; };
  result.rank = 1 + static_cast<int32_t>(add_up(d.values, d.count, is_better));
  for (int i = thread_index(); i < row.listed_tokens; i += thread_count())
    room[i] = {listed[i], d.logprob(d.visible_logit(listed[i]), log_total)};
  if (row.top_logprobs > 0)
    result.top_logprobs = list_best(d, row.top_logprobs, log_total, room + row.listed_tokens);
}

struct SamplingKernel : Kernel<kSearchThreads> {
  static LOCKSTEP_DEVICE const float* adjust(const Sampling& s, const SampleRow& row, int index) {
    const float* logits = s.processed.row<float>(index);
    if (row.adjustments == 0 && row.mask_words == 0) return logits;
    float* adjusted = s.adjusted.row<float>(block_index());
    const MaskWord* mask = s.batch->mask_of(row);
    for (int i = thread_index(); i < s.raw.width; i += thread_count())
      adjusted[i] = mask == nullptr || is_allowed(mask, i) ? logits[i] : -INFINITY;
    sync_block();
    for (int i = thread_index(); i < row.adjustments; i += thread_count())
      s.batch->adjustments[row.first_adjustment + i].apply(adjusted);
    sync_block();
    return adjusted;
  }

  static LOCKSTEP_DEVICE SampleResult sample_row(const Sampling& s, int index) {
    const SampleRow& row = s.batch->samples[s.rows->first + index];
    const int count = s.raw.width;
    const Logits raw(s.raw.row<float>(index), count);
    const float* adjusted = adjust(s, row, index);
    Distribution d{adjusted == raw.values ? raw : Logits(adjusted, count),
                   inverse_temperature(row.temperature)};
    if (!is_finite(raw.largest) || !is_finite(d.largest)) return {};

    SampleResult result{.token = row.scored};
    if (row.scored == kNoToken && row.temperature > 0) {
      d.truncate_and_weigh(row);
      result.token = d.draw(row.place(s.slots));
    } else if (row.scored == kNoToken) {
      result.token = d.best();
    }
    if (row.wants_drawn_logprob) {
      if (d.total == 0) d.weigh();
      result.drawn_logprob = d.logprob(d.values[result.token], d.log_total());
    }
    if (!row.wants_logprobs) return result;

    if (row.logprobs_mode != LogprobsMode::kProcessed)
      d = {raw, row.logprobs_mode == LogprobsMode::kRaw ? 1 : d.factor};
    if (d.total == 0) d.weigh();
    report(d, row, s.batch->listed_tokens + row.first_listed_token, result,
           s.logprobs + s.batch->rooms[index]);
    return result;
  }

  static LOCKSTEP_DEVICE void run(const Sampling& s) {
    for (int index = block_index(); index < s.rows->count; index += block_count()) {
      const SampleResult result = sample_row(s, index);
      sync_block();
      if (thread_index() != 0) continue;
      s.results[index] = result;
      if (s.tokens.data != nullptr) *s.tokens.row<float>(index) = static_cast<float>(result.token);
    }
  }
};

struct TokenKeepingKernel : Kernel<128> {
  static LOCKSTEP_DEVICE void run(const TokenKeeping& k) {
    const int row = block_index() * kThreads + thread_index();
    if (row >= k.batch->inputs.all.count) return;
    k.batch->samples[row].keep(static_cast<TokenId>(*k.tokens.row<float>(row)), k.slots);
  }
};

}  // namespace

int sampling_blocks(const Driver& driver, int rows) {
  return lesser(rows, driver.properties().multiprocessors);
}

void sample(Driver& driver, const Sampling& sampling, int rows) {
  const int threads = sampling.raw.width > 4 * kSearchThreads ? kSearchThreads : 4 * kLanes;
  launch<SamplingKernel>(driver, sampling_blocks(driver, rows), sampling, sizeof(SearchShared),
                         threads);
}

void keep_tokens(Driver& driver, const TokenKeeping& keeping, int rows) {
  launch<TokenKeepingKernel>(driver, ceil_div(rows, TokenKeepingKernel::kThreads), keeping);
}

}  // namespace lockstep::gpu
