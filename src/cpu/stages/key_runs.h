#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "base/range.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::cpu {

/// A softmax takes its keys in spans of this many blocks, which are aligned to absolute positions.
inline constexpr int kSpanBlocks = 8;
inline constexpr int kSpanTokens = kSpanBlocks * kBlockTokens;

/// The keys that a query sees.
struct Sight {
  const int32_t* table = nullptr;  ///< Its sequence's blocks.
  int32_t first = 0;
  int32_t last = 0;

  Range blocks_in(int span) const {
    return {std::max(first / kBlockTokens, span * kSpanBlocks),
            std::min(last / kBlockTokens + 1, (span + 1) * kSpanBlocks)};
  }
};

/// Some blocks of one span, and consecutive queries that all read just those of it.
struct KeyRun {
  Range queries;
  int span = 0;
  Range blocks;  ///< Their places in `table`.
  const int32_t* table = nullptr;
};

/// The runs of some queries, span by span. The heads of a group, the tokens of a prefill and the
/// samples of a prompt so share each load of a block that they have in common.
class KeyRuns {
 public:
  explicit KeyRuns(std::span<const Sight> sights) : sights_(sights) {
    span_ = std::ranges::min(sights, {}, &Sight::first).first / kSpanTokens;
    end_span_ = std::ranges::max(sights, {}, &Sight::last).last / kSpanTokens + 1;
  }

  std::optional<KeyRun> next() {
    for (; span_ < end_span_; ++span_, query_ = 0) {
      while (query_ < std::ssize(sights_)) {
        const Sight& sight = sights_[query_];
        KeyRun run{{query_, query_ + 1}, span_, sight.blocks_in(span_), sight.table};
        ++query_;
        if (run.blocks.begin >= run.blocks.end) continue;
        while (query_ < std::ssize(sights_) && shares(run, sights_[query_]))
          run.queries.end = ++query_;
        return run;
      }
    }
    return std::nullopt;
  }

 private:
  static bool shares(const KeyRun& run, const Sight& sight) {
    const auto [begin, end] = sight.blocks_in(run.span);
    return begin == run.blocks.begin && end == run.blocks.end &&
           (sight.table == run.table ||
            std::equal(sight.table + begin, sight.table + end, run.table + begin));
  }

  std::span<const Sight> sights_;
  int span_ = 0;
  int end_span_ = 0;
  int64_t query_ = 0;
};

}  // namespace lockstep::cpu
