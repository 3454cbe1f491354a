#include "sched/expert_placement.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "base/range.h"

namespace lockstep::sched {
namespace {

// A smaller gain is noise, and moving experts is not free.
constexpr double kLeastGain = 0.03;

struct Copy {
  int32_t expert = 0;
  double load = 0;
};

struct Bin {
  std::vector<Copy> copies;
  int64_t slots = 0;
  double load = 0;
};

// Each spare slot goes to the expert with the highest load per copy. Heaviest first.
std::vector<Copy> make_copies(std::span<const int64_t> loads, size_t slots) {
  std::vector<int> counts(loads.size(), 1);
  std::vector<double> shares(loads.begin(), loads.end());
  for (size_t spare = loads.size(); spare < slots; ++spare) {
    const size_t expert = std::ranges::max_element(shares) - shares.begin();
    shares[expert] = static_cast<double>(loads[expert]) / ++counts[expert];
  }
  std::vector<Copy> copies;
  for (int32_t expert = 0; expert < std::ssize(loads); ++expert)
    copies.insert(copies.end(), counts[expert], {expert, shares[expert]});
  std::ranges::stable_sort(copies, std::greater(), &Copy::load);
  return copies;
}

std::vector<Bin> fill_lightest_first(std::span<const Copy> copies,
                                     std::span<const int64_t> slot_counts) {
  std::vector<Bin> bins;
  for (const int64_t slots : slot_counts) bins.push_back({.slots = slots});
  for (const Copy& copy : copies) {
    Bin& lightest = *std::ranges::min_element(bins, {}, [](const Bin& bin) {
      return std::pair(std::ssize(bin.copies) == bin.slots, bin.load);
    });
    lightest.copies.push_back(copy);
    lightest.load += copy.load;
  }
  return bins;
}

// Every rank must fill its slots, so the greedy pass leaves gaps that a swap can close. Makes the
// one that most relieves the heaviest rank, if there is any.
bool swap_once(std::vector<Bin>& bins) {
  Bin& heaviest = *std::ranges::max_element(bins, {}, &Bin::load);
  double best = heaviest.load * (1 - 1e-3);
  std::optional<std::tuple<Copy*, Bin*, Copy*>> swap;
  for (Copy& given : heaviest.copies) {
    for (Bin& other : bins) {
      for (Copy& taken : other.copies) {
        const double moved = given.load - taken.load;
        const double peak = std::max(heaviest.load - moved, other.load + moved);
        if (peak >= best) continue;
        best = peak;
        swap = {&given, &other, &taken};
      }
    }
  }
  if (!swap) return false;
  const auto [given, other, taken] = *swap;
  heaviest.load -= given->load - taken->load;
  other->load += given->load - taken->load;
  std::swap(*given, *taken);
  return true;
}

void refill(std::span<int32_t> slots, std::vector<Copy> copies) {
  std::vector<int32_t*> vacated;
  for (int32_t& slot : slots) {
    const auto stays = std::ranges::find(copies, slot, &Copy::expert);
    if (stays == copies.end()) {
      vacated.push_back(&slot);
    } else {
      copies.erase(stays);
    }
  }
  for (size_t i = 0; i < vacated.size(); ++i) *vacated[i] = copies[i].expert;
}

}  // namespace

std::vector<double> rank_loads(const Placement& placement, std::span<const int64_t> slot_counts,
                               std::span<const int64_t> expert_loads) {
  std::vector<int> copies(expert_loads.size());
  for (const int32_t expert : placement) ++copies[expert];
  std::vector<double> loads;
  for (const Range slots : laid_end_to_end(slot_counts)) {
    double& load = loads.emplace_back();
    for (const int32_t expert : std::span(placement).subspan(slots.begin, slots.size()))
      load += static_cast<double>(expert_loads[expert]) / copies[expert];
  }
  return loads;
}

Placement rebalance(const Placement& current, std::span<const int64_t> slot_counts,
                    std::span<const int64_t> expert_loads) {
  std::vector<Bin> bins =
      fill_lightest_first(make_copies(expert_loads, current.size()), slot_counts);
  while (swap_once(bins)) {
  }
  const double peak = std::ranges::max(bins, {}, &Bin::load).load;
  if (peak >= (1 - kLeastGain) * std::ranges::max(rank_loads(current, slot_counts, expert_loads)))
    return current;

  Placement next = current;
  const std::vector<Range> runs = laid_end_to_end(slot_counts);
  for (size_t rank = 0; rank < runs.size(); ++rank)
    refill(std::span(next).subspan(runs[rank].begin, runs[rank].size()), bins[rank].copies);
  return next;
}

}  // namespace lockstep::sched
