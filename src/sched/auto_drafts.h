#pragma once

#include <map>
#include <memory>
#include <utility>

#include "sched/draft_index.h"
#include "sched/rollout_history.h"
#include "sched/scheduler.h"
#include "sched/step_cost.h"

namespace lockstep::sched {

/// The method `auto`. It drafts from a sequence's prompt and from all samples of that prompt, past
/// and present, and gives out only the drafts that are likely to save more than their rows cost.
/// It needs each step to be committed before the next is planned.
class AutoDrafts {
 public:
  /// The prompts divide these, which take 48 MB.
  static constexpr size_t kMostIndexSlots = size_t{1} << 22;

  AutoDrafts(const Limits& limits, int most_drafts) : limits_(limits), most_drafts_(most_drafts) {}

  /// Learns from a committed step that took so long, and gives its sequences their drafts.
  /// `running` is how many the scheduler has now.
  void end_step(const ScheduledStep& step, int running, double seconds);
  size_t indexed_prompts() const { return indexes_.size(); }
  size_t index_slots() const;

 private:
  /// How often one kind of guess was right of late.
  class HitRate {
   public:
    void add(bool is_hit);
    double chance() const { return hits_ / guesses_; }

   private:
    double hits_ = 0;
    double guesses_ = 2;  // So that a few lucky ones do not make it bold.
  };

  /// How far a sequence is indexed. A sequence may leave unannounced, so this never points to it.
  struct Track {
    std::shared_ptr<DraftIndex> index;
    DraftContext context;
    int indexed = 0;
    int64_t step = 0;  ///< The last one after which it was up to date.
  };

  struct Tracked {
    Sequence* sequence;
    Track* track;
  };

  uint64_t prompt_hash(const Sequence& sequence) const;
  std::shared_ptr<DraftIndex> index_for(const Sequence& sequence);
  void divide_slots();
  Track* track_of(const Sequence& sequence);
  HitRate& hit_rate(const Sequence& sequence, const Guess& guess);
  void grade_guesses(const Sequence& sequence, const Track& track);
  std::vector<Tracked> catch_up(std::span<Sequence* const> sequences);
  double least_chance(int plain_rows, int rows, double tokens) const;
  void give_drafts(std::span<const Tracked> tracked, int plain_rows);
  void drop_stale_tracks();

  Limits limits_;
  int most_drafts_;
  int64_t step_ = 0;
  StepCost cost_;
  std::array<HitRate, Guess::kKinds> greedy_rates_;
  std::array<HitRate, Guess::kKinds> sampled_rates_;
  RolloutHistory history_;
  std::map<uint64_t, std::weak_ptr<DraftIndex>> indexes_;  // By the prompt's hash.
  std::map<std::pair<RequestId, int>, Track> tracks_;
};

}  // namespace lockstep::sched
