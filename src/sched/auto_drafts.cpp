#include "sched/auto_drafts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <queue>

namespace lockstep::sched {
namespace {

// Where a draft must be surer than this, so little can be gained that nothing is even indexed.
constexpr double kSurestGuess = 0.95;
// The most that a step's drafts may lose if rows cost more than they seem to. It pays for learning.
constexpr double kMostRisk = 1.015;
// A long prompt may come from the prefix cache in less time than indexing it would take.
constexpr size_t kMostIndexedPromptTokens = 4096;

std::span<const TokenId> prompt_of(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.prompt_length);
}

std::span<const TokenId> tokens_from(const Sequence& sequence, int position) {
  return std::span(sequence.tokens).subspan(std::min(position, sequence.length()));
}

bool only_decodes(const StepPlan& plan) {
  return plan.tokens.size() == plan.samples.size() + plan.processor_samples.size() &&
         std::ranges::count(plan.samples, kNoToken, &SampleRow::scored) == std::ssize(plan.samples);
}

// The rows that the next step has without drafts, unless it admits a prompt.
int count_plain_rows(const ScheduledStep& step, int running) {
  int rows = running;
  for (const Sequence* sequence : step.chunk_owners) {
    if (sequence->computed > 0) rows += std::max(sequence->pending_rows() - 1, 0);
  }
  return rows;
}

std::vector<Sequence*> sequences_that_drew(const ScheduledStep& step) {
  std::vector<Sequence*> sequences;
  std::ranges::unique_copy(step.owners, std::back_inserter(sequences));
  std::erase_if(sequences, [](const Sequence* one) { return one->length() <= one->prompt_length; });
  return sequences;
}

}  // namespace

void AutoDrafts::HitRate::add(bool is_hit) {
  constexpr double kKept = 1 - 1.0 / 256;
  hits_ = kKept * hits_ + (is_hit ? 1 : 0);
  guesses_ = kKept * guesses_ + 1;
}

void AutoDrafts::end_step(const ScheduledStep& step, int running, double seconds) {
  ++step_;
  if (only_decodes(step.plan)) {
    cost_.add_step(static_cast<int>(step.plan.tokens.size()), seconds);
  } else {
    cost_.skip_step();
  }
  const std::vector<Sequence*> sequences = sequences_that_drew(step);
  for (const Sequence* sequence : sequences) {
    const bool has_ended = sequence->computed == 0;
    if (!has_ended || !limits_.prefix_caching) continue;
    history_.add(prompt_hash(*sequence), sequence->sampling.seed(),
                 tokens_from(*sequence, sequence->prompt_length));
  }
  if (running == 0) return drop_stale_tracks();
  // The tracks outlast a spell without drafts, or each prompt's step would have them made again.
  const int rows = count_plain_rows(step, running);
  if (rows >= limits_.max_tokens || least_chance(rows, rows, rows) > kSurestGuess) return;
  give_drafts(catch_up(sequences), rows);
  drop_stale_tracks();
}

// The adapter is left out, since a trainer's has a new id after each update. Without the prefix
// cache, no request gains by another's work.
uint64_t AutoDrafts::prompt_hash(const Sequence& sequence) const {
  if (!limits_.prefix_caching) return sequence.request;
  const std::span<const TokenId> prompt = prompt_of(sequence);
  Hash128 hash = hash_bytes({reinterpret_cast<const char*>(prompt.data()), prompt.size_bytes()},
                            sequence.cache_salt);
  for (const ImageTile& tile : sequence.tiles) hash = hash_tile(hash, tile, tile.position);
  return hash.low;
}

std::shared_ptr<DraftIndex> AutoDrafts::index_for(const Sequence& sequence) {
  const uint64_t hash = prompt_hash(sequence);
  if (auto shared = indexes_[hash].lock()) return shared;
  auto index = std::make_shared<DraftIndex>();
  indexes_[hash] = index;
  divide_slots();
  const std::span<const TokenId> prompt = prompt_of(sequence);
  DraftContext context;
  index->add(context, prompt.last(std::min(prompt.size(), kMostIndexedPromptTokens)));
  for (const Rollout& rollout : history_.find(hash)) {
    context = DraftContext(prompt, rollout.seed);
    index->add(context, rollout.tokens);
  }
  return index;
}

void AutoDrafts::divide_slots() {
  for (const auto& [hash, entry] : indexes_) {
    if (const auto index = entry.lock())
      index->limit_slots(std::bit_floor(kMostIndexSlots / indexes_.size()));
  }
}

size_t AutoDrafts::index_slots() const {
  size_t slots = 0;
  for (const auto& [hash, entry] : indexes_) {
    if (const auto index = entry.lock()) slots += index->slots();
  }
  return slots;
}

// Null for a sequence that has none and can use no draft.
AutoDrafts::Track* AutoDrafts::track_of(const Sequence& sequence) {
  const std::pair id(sequence.request, sequence.index);
  if (const auto found = tracks_.find(id); found != tracks_.end()) return &found->second;
  if (sequence.draft_room() <= 0) return nullptr;
  const DraftContext start(prompt_of(sequence), sequence.sampling.seed());
  return &(tracks_[id] = {index_for(sequence), start, sequence.prompt_length, /*step=*/-1});
}

AutoDrafts::HitRate& AutoDrafts::hit_rate(const Sequence& sequence, const Guess& guess) {
  return (sequence.sampling.seed() ? sampled_rates_ : greedy_rates_)[guess.kind];
}

// Compares the new tokens with what would have been drafted, so learning costs no row.
void AutoDrafts::grade_guesses(const Sequence& sequence, const Track& track) {
  DraftContext context = track.context;
  for (const TokenId token : tokens_from(sequence, track.indexed)) {
    const Guess guess = track.index->guess(context);
    if (guess.token != kNoToken) hit_rate(sequence, guess).add(guess.token == token);
    context.append(token);
  }
}

// All are graded before any is indexed, since no draft could have known a sibling's new token.
std::vector<AutoDrafts::Tracked> AutoDrafts::catch_up(std::span<Sequence* const> sequences) {
  std::vector<Tracked> tracked;
  for (Sequence* sequence : sequences) {
    Track* track = track_of(*sequence);
    if (track == nullptr) continue;
    if (track->step == step_ - 1) grade_guesses(*sequence, *track);
    tracked.push_back({sequence, track});
  }
  for (const auto [sequence, track] : tracked) {
    track->index->add(track->context, tokens_from(*sequence, track->indexed));
    track->indexed = sequence->length();
    track->step = step_;
  }
  return tracked;
}

// The chance at which one more draft pays, in a step that has `rows` and is expected to yield
// `tokens`. A right draft saves its own row, and its share of a step's fixed cost. But a batch
// takes as many steps as its slowest sample, so among many samples only half of that share counts.
double AutoDrafts::least_chance(int plain_rows, int rows, double tokens) const {
  const double elasticity = cost_.elasticity(rows);
  const double fixed_share = (1 - elasticity) * (1 + 1.0 / plain_rows) / 2;
  return elasticity / (elasticity + fixed_share) * tokens / rows;
}

// The likeliest draft of all comes first. Each is right only if those before it in its sequence
// are.
void AutoDrafts::give_drafts(std::span<const Tracked> tracked, int plain_rows) {
  struct Offer {
    double chance;
    Tracked owner;
    DraftContext context;  // Before the token.
    TokenId token;

    bool operator<(const Offer& other) const { return chance < other.chance; }
  };
  std::priority_queue<Offer> offers;
  const auto offer = [&](const Tracked& owner, const DraftContext& context, double chance) {
    const Sequence& sequence = *owner.sequence;
    if (std::ssize(sequence.drafts) >= std::min(most_drafts_, sequence.draft_room())) return;
    const Guess guess = owner.track->index->guess(context);
    if (guess.token == kNoToken) return;
    offers.push({chance * hit_rate(sequence, guess).chance(), owner, context, guess.token});
  };
  for (const Tracked& owner : tracked) offer(owner, owner.track->context, 1);

  double tokens = plain_rows;
  double longest_time = plain_rows;  // In units of a plain step's time for one token.
  for (int rows = plain_rows; rows < limits_.max_tokens && !offers.empty(); ++rows) {
    Offer best = offers.top();
    if (best.chance <= least_chance(plain_rows, rows, tokens)) return;
    tokens += best.chance;
    longest_time *= std::pow(1 + 1.0 / rows, cost_.highest_elasticity(rows));
    if (longest_time > kMostRisk * tokens) return;
    offers.pop();
    best.owner.sequence->drafts.push_back(best.token);
    best.context.append(best.token);
    offer(best.owner, best.context, best.chance);
  }
}

void AutoDrafts::drop_stale_tracks() {
  std::erase_if(tracks_, [&](const auto& entry) { return entry.second.step < step_; });
  std::erase_if(indexes_, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace lockstep::sched
