#include <lockstep/plugin/scalar_math.h>

#include "kernels/arithmetic.h"
#include "kernels/sampler.h"

namespace lockstep::gpu {
namespace {

constexpr int kSamplerThreads = 1024;
constexpr int kBinBits = 12;
// The mass of the likeliest token. 2^23 such tokens still fit a sum.
constexpr float kFullMass = 0x1p40F;

// Shared memory has no quick 64-bit atomic, so the thread that overflows the low half carries.
struct Bin {
  uint32_t low;
  uint32_t high;

  LOCKSTEP_DEVICE void add(uint64_t x) {
    const auto part = static_cast<uint32_t>(x);
    const uint32_t carry = atomic_add(&low, part) + part < part ? 1 : 0;
    if (x >> 32 != 0 || carry != 0) atomic_add(&high, static_cast<uint32_t>(x >> 32) + carry);
  }

  LOCKSTEP_DEVICE uint64_t value() const { return uint64_t{high} << 32 | low; }
};

struct SamplerShared {
  Bin bins[1 << kBinBits];
  uint64_t sums[kSamplerThreads / kLanes];
  float maxima[kSamplerThreads / kLanes];
  uint32_t found;
};

// The whole block calls each function from here on, and all its threads get the result.

// A thread loads eight logits before it looks at any, so that their latencies overlap.
template <typename Visit>
LOCKSTEP_DEVICE void for_each_logit(const float* logits, int count, Visit visit) {
  for (int first = 8 * thread_index(); first < count; first += 8 * thread_count()) {
    const auto* vectors = reinterpret_cast<const Vector<float>*>(logits + first);
    const Vector<float> eight[2] = {vectors[0], vectors[1]};  // Rows are padded.
    LOCKSTEP_UNROLL
    for (int i = 0; i < 8; ++i)
      if (first + i < count) visit(first + i, eight[i / 4].at[i % 4]);
  }
}

// A measure takes a token and its logit.
template <typename Measure>
LOCKSTEP_DEVICE uint64_t add_up(const float* logits, int count, Measure measure) {
  uint64_t sum = 0;
  for_each_logit(logits, count, [&](int token, float logit) { sum += measure(token, logit); });
  return block_reduce(sum, shared_memory<SamplerShared>().sums, Sum());
}

LOCKSTEP_DEVICE float largest_of(const float* logits, int count) {
  float largest = -INFINITY;
  for_each_logit(logits, count, [&](int, float logit) { largest = maximum(largest, logit); });
  return block_reduce(largest, shared_memory<SamplerShared>().maxima, Maximum());
}

// The first index at which the running sum passes `place`, which is left counted from its start.
// The total must pass it.
template <typename Measure>
LOCKSTEP_DEVICE int locate(int count, uint64_t& place, Measure measure) {
  uint64_t* sums = shared_memory<SamplerShared>().sums;
  const int warps = thread_count() / kLanes;
  int begin = 0;
  for (int end = count; end - begin > 1;) {
    const int part = ceil_div(end - begin, warps);
    const int from = begin + warp_index() * part;
    uint64_t sum = 0;
    LOCKSTEP_UNROLL_8
    for (int i = from + lane_index(); i < lesser(from + part, end); i += kLanes) sum += measure(i);
    sum = warp_reduce(sum, Sum());
    if (lane_index() == 0) sums[warp_index()] = sum;
    sync_block();
    for (int warp = 0; warp < warps - 1 && sums[warp] <= place; ++warp) {
      place -= sums[warp];
      begin += part;
    }
    end = lesser(begin + part, end);
    sync_block();
  }
  return begin;
}

// The best tokens, down to some standing, and what they measure together.
struct Cut {
  uint64_t standing = 0;
  uint64_t measure = 0;
};

// The fewest best tokens whose measure reaches the target, found digit by digit of their logits.
template <typename Measure>
LOCKSTEP_DEVICE Cut find_cut(const float* logits, int count, uint64_t target, Measure measure) {
  Bin* bins = shared_memory<SamplerShared>().bins;
  uint64_t place = target - 1;
  uint64_t order = 0;  // Its first digits.
  for (int left = 32; left > 0;) {
    const int bits = lesser(left, kBinBits);
    const int last_bin = (1 << bits) - 1;
    left -= bits;
    for (int i = thread_index(); i <= last_bin; i += thread_count()) bins[i] = {};
    sync_block();
    for_each_logit(logits, count, [&](int token, float logit) {
      const uint64_t digits = order_of(logit) >> left;
      if (digits >> bits != order) return;
      if (const uint64_t x = measure(token, logit); x != 0) bins[digits & last_bin].add(x);
    });
    sync_block();
    const auto from_the_best = [=](int i) { return bins[last_bin - i].value(); };
    order = order << bits | (last_bin - locate(last_bin + 1, place, from_the_best));
  }
  const auto of_ties = [&](int token) {
    return order_of(logits[token]) == order ? measure(token, logits[token]) : uint64_t{0};
  };
  const int last = locate(count, place, of_ties);
  return {standing_of(static_cast<uint32_t>(order), last), target - 1 - place + of_ties(last)};
}

LOCKSTEP_DEVICE Cut find_best(const float* logits, int count, int wanted) {
  return find_cut(logits, count, wanted, [](int, float) { return uint64_t{1}; });
}

struct Distribution {
  const float* logits;
  int count;
  float largest;
  float factor = 1;
  uint64_t least_standing = 0;
  float least_weight = 0;
  uint64_t total = 0;
  bool hides_impossible = false;

  // Rounded up, so that every token with any weight can be drawn.
  LOCKSTEP_DEVICE uint64_t mass(int token, float logit) const {
    const float weight = rough_two_to_the((logit - largest) * factor * kLog2E);
    const bool is_kept =
        standing_of(order_of(logit), token) >= least_standing && weight >= least_weight;
    return is_kept ? static_cast<uint64_t>(ceilf(weight * kFullMass)) : 0;
  }

  LOCKSTEP_DEVICE float visible_logit(int token) const {
    return hides_impossible && mass(token, logits[token]) == 0 ? -INFINITY : logits[token];
  }

  LOCKSTEP_DEVICE void weigh() {
    total = add_up(logits, count, [this](int token, float logit) { return mass(token, logit); });
  }

  LOCKSTEP_DEVICE void truncate_and_weigh(const SampleRow& row) {
    if (row.top_k > 0 && row.top_k < count)
      least_standing = find_best(logits, count, row.top_k).standing;
    least_weight = row.min_p;
    hides_impossible = true;
    weigh();
    if (row.top_p >= 1) return;
    const auto share = static_cast<uint64_t>(ceil(row.top_p * static_cast<double>(total)));
    const uint64_t target = lesser(greater(share, uint64_t{1}), total);
    // Even all the tokens together, if each were below this, would not be needed.
    const uint64_t negligible = (total - target) / count;
    const Cut cut = find_cut(logits, count, target, [&](int token, float logit) {
      const uint64_t x = mass(token, logit);
      return x < negligible ? 0 : x;
    });
    least_standing = cut.standing;
    total = cut.measure;
  }

  LOCKSTEP_DEVICE int draw(double uniform) const {
    uint64_t place = lesser(static_cast<uint64_t>(uniform * static_cast<double>(total)), total - 1);
    return locate(count, place, [this](int token) { return mass(token, logits[token]); });
  }

  LOCKSTEP_DEVICE int best() const {
    uint64_t place = 0;
    return locate(count, place, [this](int token) { return uint64_t{logits[token] == largest}; });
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
  uint32_t& found = shared_memory<SamplerShared>().found;
  if (thread_index() == 0) found = 0;
  const uint64_t least = find_best(d.logits, d.count, wanted).standing;
  for (int token = thread_index(); token < d.count; token += thread_count()) {
    if (standing_of(order_of(d.logits[token]), token) < least) continue;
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
  const float chosen = d.logits[result.token];
  result.logprob = d.logprob(chosen, log_total);
  const auto is_better = [&](int, float logit) { return uint64_t{logit > chosen}; };
  result.rank = 1 + static_cast<int32_t>(add_up(d.logits, d.count, is_better));
  for (int i = thread_index(); i < row.listed_tokens; i += thread_count())
    room[i] = {listed[i], d.logprob(d.visible_logit(listed[i]), log_total)};
  if (row.top_logprobs > 0)
    result.top_logprobs = list_best(d, row.top_logprobs, log_total, room + row.listed_tokens);
}

struct SamplingKernel : Kernel<kSamplerThreads> {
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
    const float* raw = s.raw.row<float>(index);
    const float raw_largest = largest_of(raw, count);
    Distribution d{adjust(s, row, index), count, raw_largest, inverse_temperature(row.temperature)};
    if (d.logits != raw) d.largest = largest_of(d.logits, count);
    if (!is_finite(raw_largest) || !is_finite(d.largest)) return {};

    SampleResult result{.token = row.scored};
    if (row.scored == kNoToken && row.temperature > 0) {
      d.truncate_and_weigh(row);
      result.token = d.draw(row.place(s.slots));
    } else if (row.scored == kNoToken) {
      result.token = d.best();
    }
    if (row.wants_drawn_logprob) {
      if (d.total == 0) d.weigh();
      result.drawn_logprob = d.logprob(d.logits[result.token], d.log_total());
    }
    if (!row.wants_logprobs) return result;

    if (row.logprobs_mode != LogprobsMode::kProcessed)
      d = {raw, count, raw_largest, row.logprobs_mode == LogprobsMode::kRaw ? 1 : d.factor};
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
  const int threads = sampling.raw.width > 4 * kSamplerThreads ? kSamplerThreads : 4 * kLanes;
  launch<SamplingKernel>(driver, sampling_blocks(driver, rows), sampling, sizeof(SamplerShared),
                         threads);
}

void keep_tokens(Driver& driver, const TokenKeeping& keeping, int rows) {
  launch<TokenKeepingKernel>(driver, ceil_div(rows, TokenKeepingKernel::kThreads), keeping);
}

}  // namespace lockstep::gpu
