#include "sched/drafting.h"

#include <algorithm>
#include <utility>

namespace lockstep::sched {

std::vector<TokenId> look_up_drafts(std::span<const TokenId> tokens, int count) {
  constexpr size_t kShortest = 2;
  constexpr size_t kLongest = 4;
  size_t best_end = 0;
  size_t best = kShortest - 1;
  for (size_t end = tokens.size() - 1; end > 0 && best < kLongest; --end) {
    size_t matched = 0;
    while (matched < std::min(kLongest, end) &&
           tokens[end - 1 - matched] == tokens[tokens.size() - 1 - matched]) {
      ++matched;
    }
    if (matched <= best) continue;
    best = matched;
    best_end = end;
  }
  // Past the end of the tokens, the drafts go round again.
  std::vector<TokenId> drafts;
  for (int i = 0; best_end > 0 && i < count; ++i)
    drafts.push_back(tokens[best_end + i % (tokens.size() - best_end)]);
  return drafts;
}

void draft_by_lookup(const ScheduledStep& step, int count) {
  for (Sequence* sequence : step.chunk_owners) {
    const int wanted = std::min(count, sequence->draft_room());
    if (wanted > 0) sequence->drafts = look_up_drafts(sequence->tokens, wanted);
  }
}

StepPlan DraftPasses::plan_next() {
  StepPlan plan{.is_draft = true};
  if (std::exchange(is_first_, false)) {
    plan_first(plan);
  } else {
    plan_later(plan);
  }
  for (const Drafting& one : drafting_) {
    plan.samples.push_back(one.sampling.plan_draft(one.row, plan));
  }
  plan.extents = scheduler_.cache().extents();
  return plan;
}

// An entry has the position of its state, and the token after. So the last entry of a shared prefix
// may be of another sequence's token, which makes drafts a little worse and no output different.
// Sequences that have just ended take part too, for the prefix cache; nobody has their blocks yet.
void DraftPasses::plan_first(StepPlan& plan) {
  plan.block_table = step_.plan.block_table;
  for (size_t i = 0; i < step_.chunk_owners.size(); ++i) {
    Sequence& sequence = *step_.chunk_owners[i];
    const Chunk& ran = step_.plan.chunks[i];
    const int rows = std::min(ran.rows, sequence.length() - 1 - ran.position);
    if (rows <= 0) continue;
    const auto first_row = static_cast<int32_t>(plan.tokens.size());
    plan.chunks.push_back({first_row, rows, ran.position, ran.table_offset});
    for (int row = 0; row < rows; ++row) {
      plan.tokens.push_back(sequence.tokens[ran.position + row + 1]);
      plan.source_rows.push_back(ran.first_row + row);
    }
    if (sequence.draft_room() > 0)
      drafting_.push_back({&sequence, sequence.sampling, first_row + rows - 1});
  }
}

void DraftPasses::plan_later(StepPlan& plan) {
  std::erase_if(drafting_, [&](const Drafting& one) {
    Sequence& sequence = *one.sequence;
    const int drafts = static_cast<int>(sequence.drafts.size());
    const int entries = sequence.computed + drafts;
    return drafts == 0 || drafts >= sequence.draft_room() ||
           scheduler_.reserve(sequence, entries) < entries;
  });
  for (Drafting& one : drafting_) {
    const Sequence& sequence = *one.sequence;
    const int position = sequence.computed + static_cast<int>(sequence.drafts.size()) - 1;
    const Chunk chunk =
        plan.add_chunk({&sequence.drafts.back(), 1}, position, sequence.held.blocks);
    plan.source_rows.push_back(std::exchange(one.row, chunk.first_row));
  }
}

void DraftPasses::take(std::span<const SampleResult> results) {
  std::vector<Drafting> going_on;
  for (size_t i = 0; i < drafting_.size(); ++i) {
    if (results[i].token == kNoToken) continue;
    drafting_[i].sequence->drafts.push_back(results[i].token);
    drafting_[i].sampling.append(results[i].token);
    going_on.push_back(std::move(drafting_[i]));
  }
  drafting_ = std::move(going_on);
}

}  // namespace lockstep::sched
