#pragma once

// Sums and searches over a row of logits, by integers whose sums have no order. The whole block
// calls each function, and all its threads get the result.

#include "kernels/arithmetic.h"

namespace lockstep::gpu {

inline constexpr int kSearchThreads = 1024;
inline constexpr int kBinBits = 12;
inline constexpr int kBins = 1 << kBinBits;
inline constexpr int kMostCandidates = 1024;

/// Shared memory has no quick 64-bit atomic, so the thread that overflows the low half carries.
struct Histogram {
  uint32_t low[kBins];
  uint32_t high[kBins];

  LOCKSTEP_DEVICE void clear() {
    for (int i = thread_index(); i < kBins; i += thread_count()) low[i] = high[i] = 0;
    sync_block();
  }

  LOCKSTEP_DEVICE void add(int bin, uint64_t x) {
    if (x == 0) return;
    const auto part = static_cast<uint32_t>(x);
    const uint32_t carry = atomic_add(&low[bin], part) + part < part ? 1 : 0;
    const uint32_t rest = static_cast<uint32_t>(x >> 32) + carry;
    if (rest != 0) atomic_add(&high[bin], rest);
  }

  LOCKSTEP_DEVICE uint64_t operator[](int bin) const {
    return uint64_t{high[bin]} << 32 | low[bin];
  }
};

/// The best tokens down to some last one, and what they measure together.
struct Cut {
  float logit = -INFINITY;
  int token = INT32_MAX;
  uint64_t measure = 0;

  LOCKSTEP_DEVICE bool includes(int other_token, float other_logit) const {
    return other_logit > logit || (other_logit == logit && other_token <= token);
  }
};

struct SearchShared {
  Histogram bins;
  Cut candidates[kMostCandidates];  ///< Each measures its own token alone.
  Cut cut;
  uint64_t sums[kSearchThreads / kLanes];
  float maxima[kSearchThreads / kLanes];
  uint32_t found;
};

/// A thread loads eight logits before it looks at any, so that their latencies overlap.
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

/// A measure takes a token and its logit.
template <typename Measure>
LOCKSTEP_DEVICE uint64_t add_up(const float* logits, int count, Measure measure) {
  uint64_t sum = 0;
  for_each_logit(logits, count, [&](int token, float logit) { sum += measure(token, logit); });
  return block_reduce(sum, shared_memory<SearchShared>().sums, Sum());
}

/// A row of logits, and the range that they span.
struct Logits {
  const float* values;
  int count;
  float largest = -INFINITY;
  float bands_per_unit = 0;

  LOCKSTEP_DEVICE Logits(const float* row, int width) : values(row), count(width) {
    constexpr float kWidestRange = 32;  // What lies further down hardly ever matters.
    float negated_least = -INFINITY;
    for_each_logit(values, count, [&](int, float logit) {
      largest = maximum(largest, logit);
      negated_least = maximum(negated_least, -logit);
    });
    float* maxima = shared_memory<SearchShared>().maxima;
    largest = block_reduce(largest, maxima, Maximum());
    const float range = largest + block_reduce(negated_least, maxima, Maximum());
    bands_per_unit = (kBins - 1) / lesser(greater(range, 1e-6F), kWidestRange);
  }

  /// The bins divide the range evenly, from the best down. That changes only a search's speed.
  LOCKSTEP_DEVICE int band_of(float logit) const {
    const float band = lesser((largest - logit) * bands_per_unit, kBins - 1.0F);
    return static_cast<int>(bits_of(band + 0x1p23F) % kBins);
  }
};

/// The first index at which the running sum passes `place`, which is left counted from its start.
/// The total must pass it.
template <typename Measure>
LOCKSTEP_DEVICE int locate(int count, uint64_t& place, Measure measure) {
  uint64_t* sums = shared_memory<SearchShared>().sums;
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

/// The fewest best tokens whose measure passes `place`, found digit by digit of their logits.
template <typename Measure>
LOCKSTEP_DEVICE Cut cut_by_digits(const Logits& row, uint64_t place, Measure measure) {
  Histogram& bins = shared_memory<SearchShared>().bins;
  const uint64_t whole_place = place;
  uint64_t order = 0;  // Its first digits.
  for (int left = 32; left > 0;) {
    const int bits = lesser(left, kBinBits);
    const int last_bin = (1 << bits) - 1;
    left -= bits;
    bins.clear();
    for_each_logit(row.values, row.count, [&](int token, float logit) {
      const uint64_t digits = order_of(logit) >> left;
      if (digits >> bits == order)
        bins.add(static_cast<int>(digits) & last_bin, measure(token, logit));
    });
    sync_block();
    const auto from_the_best = [&](int i) { return bins[last_bin - i]; };
    order = order << bits | (last_bin - locate(last_bin + 1, place, from_the_best));
  }
  const auto of_ties = [&](int token) {
    return order_of(row.values[token]) == order ? measure(token, row.values[token]) : uint64_t{0};
  };
  const int last = locate(row.count, place, of_ties);
  return {row.values[last], last, whole_place - place + of_ties(last)};
}

/// The same among the candidates. Each finds out what measures as much as it or more.
LOCKSTEP_DEVICE Cut cut_by_ranking(int count, uint64_t place) {
  auto& shared = shared_memory<SearchShared>();
  for (int i = thread_index(); i < count; i += thread_count()) {
    const Cut own = shared.candidates[i];
    uint64_t down_to_own = 0;
    LOCKSTEP_UNROLL_8
    for (int j = 0; j < count; ++j) {
      const Cut other = shared.candidates[j];
      down_to_own += own.includes(other.token, other.logit) ? other.measure : 0;
    }
    if (down_to_own - own.measure <= place && place < down_to_own)
      shared.cut = {own.logit, own.token, down_to_own};
  }
  sync_block();
  return shared.cut;
}

/// The fewest best tokens whose measure reaches a target, which `target_of` makes of the total. One
/// pass finds the band in which the last of them lies, and a second lists that band's tokens.
template <typename Measure, typename Target>
LOCKSTEP_DEVICE Cut find_cut(const Logits& row, Measure measure, Target target_of) {
  auto& shared = shared_memory<SearchShared>();
  shared.bins.clear();
  if (thread_index() == 0) shared.found = 0;
  uint64_t total = 0;
  for_each_logit(row.values, row.count, [&](int token, float logit) {
    const uint64_t x = measure(token, logit);
    shared.bins.add(row.band_of(logit), x);
    total += x;
  });
  const uint64_t whole_place = target_of(block_reduce(total, shared.sums, Sum())) - 1;
  uint64_t place = whole_place;
  const int band = locate(kBins, place, [&](int i) { return shared.bins[i]; });

  const auto in_band = [&](int token, float logit) {
    return row.band_of(logit) == band ? measure(token, logit) : uint64_t{0};
  };
  for_each_logit(row.values, row.count, [&](int token, float logit) {
    if (row.band_of(logit) != band) return;
    const uint32_t index = atomic_add(&shared.found, 1);
    if (index < kMostCandidates) shared.candidates[index] = {logit, token, measure(token, logit)};
  });
  sync_block();
  const auto count = static_cast<int>(shared.found);
  Cut cut =
      count <= kMostCandidates ? cut_by_ranking(count, place) : cut_by_digits(row, place, in_band);
  cut.measure += whole_place - place;
  return cut;
}

LOCKSTEP_DEVICE Cut find_best(const Logits& row, int wanted) {
  return find_cut(
      row, [](int, float) { return uint64_t{1}; },
      [=](uint64_t /*total*/) { return static_cast<uint64_t>(wanted); });
}

}  // namespace lockstep::gpu
