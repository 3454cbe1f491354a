#include "sched/draft_index.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"

namespace lockstep::sched {

DraftContext::DraftContext(std::span<const TokenId> prompt, std::optional<int64_t> seed) {
  for (const TokenId token : prompt.last(std::min(prompt.size(), last_.size()))) append(token);
  output_hash_ = hash_combine(seed ? 1 : 0, seed.value_or(0));
}

void DraftContext::append(TokenId token) {
  std::shift_right(last_.begin(), last_.end(), 1);
  last_.front() = token;
  known_ = std::min(known_ + 1, kLengths.back());
  if (output_hash_) output_hash_ = hash_combine(*output_hash_, token);
}

std::array<uint32_t, DraftContext::kMatches> DraftContext::keys() const {
  const auto key_of = [](uint64_t hash) { return std::max(static_cast<uint32_t>(hash), 1U); };
  std::array<uint32_t, kMatches> keys{};
  uint64_t hash = 0;
  for (int match = 0, hashed = 0; match < std::ssize(kLengths) && kLengths[match] <= known_;
       ++match) {
    for (; hashed < kLengths[match]; ++hashed) hash = mix_bits(hash + last_[hashed] + 1);
    keys[match] = key_of(hash);
  }
  if (output_hash_) keys.back() = key_of(*output_hash_);
  return keys;
}

void DraftIndex::Slot::vote(TokenId choice) {
  // Halving the counts lets a new majority take over soon.
  constexpr int kMostVotes = 32;
  if (votes == kMostVotes) {
    votes /= 2;
    lead /= 2;
  }
  ++votes;
  if (choice == token) {
    ++lead;
  } else if (lead > 1) {
    --lead;
  } else {  // The newer token wins a tie.
    token = choice;
    lead = 1;
  }
}

// One, two or more sources that all agree; or a clear lead; or neither.
int DraftIndex::Slot::agreement() const {
  if (lead == votes) return std::min<int>(votes, 3) - 1;
  return 2 * lead > votes ? 3 : 4;
}

size_t DraftIndex::place_of(uint32_t key) const {
  const size_t mask = slots_.size() - 1;
  size_t place = key & mask;
  while (slots_[place].key != 0 && slots_[place].key != key) place = (place + 1) & mask;
  return place;
}

void DraftIndex::limit_slots(size_t slots) {
  if (slots_.size() > slots) *this = DraftIndex();
  most_slots_ = std::min(slots, kMostSlots);
}

void DraftIndex::make_room() {
  if (2 * (used_ + DraftContext::kMatches) <= slots_.size()) return;
  if (slots_.size() >= most_slots_) {
    std::ranges::fill(slots_, Slot());
    used_ = 0;
    return;
  }
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
    if (slot.key != 0) slots_[place_of(slot.key)] = slot;
  }
}

void DraftIndex::add(DraftContext& context, std::span<const TokenId> tokens) {
  for (const TokenId token : tokens) {
    make_room();
    for (const uint32_t key : context.keys()) {
      if (key == 0) continue;
      Slot& slot = slots_[place_of(key)];
      if (std::exchange(slot.key, key) == 0) ++used_;
      slot.vote(token);
    }
    context.append(token);
  }
}

Guess DraftIndex::guess(const DraftContext& context) const {
  const auto keys = context.keys();
  for (int match = DraftContext::kMatches - 1; match >= 0; --match) {
    if (keys[match] == 0) continue;
    const Slot& slot = slots_[place_of(keys[match])];
    if (slot.key != 0) return {slot.token, match * Guess::kAgreements + slot.agreement()};
  }
  return {};
}

}  // namespace lockstep::sched
