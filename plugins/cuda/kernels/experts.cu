#include "kernels/arithmetic.h"
#include "kernels/experts.h"

namespace lockstep::gpu {
namespace {

// A warp takes a row. Shared memory has each expert's score and merit, and each group's merit.
struct RoutingKernel : Kernel<kLanes> {
  static LOCKSTEP_DEVICE void score(const Routing& r, const float* logits, float* scores) {
    const int experts = r.logits.width;
    if (r.score == op::Route::Score::kSigmoid) {
      for (int i = lane_index(); i < experts; i += kLanes) scores[i] = sigmoid(logits[i]);
      return;
    }
    float largest = -INFINITY;
    for (int i = lane_index(); i < experts; i += kLanes) largest = maximum(largest, logits[i]);
    largest = warp_reduce(largest, Maximum());
    float total = 0;
    for (int i = lane_index(); i < experts; i += kLanes)
      total += scores[i] = two_to_the((logits[i] - largest) * kLog2E);
    const float inverse = 1 / warp_reduce(total, Sum());
    for (int i = lane_index(); i < experts; i += kLanes) scores[i] *= inverse;
  }

  // The best standing that is below `bound`, among every `step`-th merit.
  static LOCKSTEP_DEVICE uint64_t best_below(uint64_t bound, const float* merits, int first,
                                             int count, int step) {
    uint64_t best = 0;
    for (int i = first; i < count; i += step) {
      const uint64_t standing = standing_of(order_of(merits[i]), i);
      if (standing < bound) best = greater(best, standing);
    }
    return best;
  }

  static LOCKSTEP_DEVICE uint64_t next_best(uint64_t bound, const float* merits, int count) {
    return warp_reduce(best_below(bound, merits, lane_index(), count, kLanes), Maximum());
  }

  static LOCKSTEP_DEVICE void drop_groups(const Routing& r, float* merits, float* group_merits) {
    const int size = r.logits.width / r.groups;
    for (int group = lane_index(); group < r.groups; group += kLanes) {
      float sum = 0;
      uint64_t bound = UINT64_MAX;
      for (int i = 0; i < lesser(r.group_top, size); ++i) {
        bound = best_below(bound, merits + group * size, 0, size, 1);
        sum += merits[group * size + index_in(bound)];
      }
      group_merits[group] = sum;
    }
    sync_warp();
    uint64_t least = UINT64_MAX;
    for (int i = 0; i < r.kept_groups; ++i) least = next_best(least, group_merits, r.groups);
    for (int i = lane_index(); i < r.logits.width; i += kLanes)
      if (standing_of(order_of(group_merits[i / size]), i / size) < least) merits[i] = -INFINITY;
  }

  static LOCKSTEP_DEVICE void run(const Routing& r) {
    if (block_index() >= r.rows->count) return;
    const int experts = r.logits.width;
    const int top_k = r.out.width / 2;
    float* scores = &shared_memory<float>();
    float* merits = scores + experts;
    score(r, r.logits.row<float>(block_index()), scores);
    for (int i = lane_index(); i < experts; i += kLanes)
      merits[i] = r.bias != nullptr ? scores[i] + r.bias[i] : scores[i];
    sync_warp();
    if (r.kept_groups < r.groups) drop_groups(r, merits, merits + experts);

    float* out = r.out.row<float>(block_index());
    float total = 1e-20F;  // As in transformers, where it keeps a sum of zeros from dividing.
    uint64_t bound = UINT64_MAX;
    for (int i = 0; i < top_k; ++i) {
      bound = next_best(bound, merits, experts);
      total += scores[index_in(bound)];
      if (i % kLanes == lane_index()) out[i] = static_cast<float>(index_in(bound));
    }
    for (int i = lane_index(); i < top_k; i += kLanes)
      out[top_k + i] =
          scores[static_cast<int>(out[i])] * (r.normalises ? r.scale / total : r.scale);
  }
};

struct PackingKernel : Kernel<128> {
  static LOCKSTEP_DEVICE void run(const ChoicePacking& p) {
    const bool is_real = p.first + block_index() < p.own->count;
    const int row = p.own->first + p.first + block_index();
    for (int i = thread_index(); i < p.packed_routes.width; i += kThreads)
      p.packed_routes.row<float>(block_index())[i] = is_real ? p.routes.row<float>(row)[i] : -1;
    if (!is_real) return;
    auto* to = reinterpret_cast<Vector<Bf16>*>(p.packed_x.row<Bf16>(block_index()));
    const auto* from = reinterpret_cast<const Vector<Bf16>*>(p.x.row<Bf16>(row));
    for (int i = thread_index(); i < ceil_div(p.x.width, 8); i += kThreads) to[i] = from[i];
  }
};

// One block does it all, with its tables in shared memory.
struct SortingKernel : Kernel<512> {
  struct Tables {
    uint32_t* totals;  // Of the sorted choices, and of the jobs.
    uint32_t* first_copy;
    uint32_t* copies;
    uint32_t* next_copy;
    uint32_t* counts;  // Later, where each slot's next choice goes.
  };

  static size_t shared_bytes(const ChoiceSorting& s) {
    return sizeof(uint32_t) * 2 * (1 + s.experts + s.slots);
  }

  static LOCKSTEP_DEVICE void index_copies(const ChoiceSorting& s, const Tables& t) {
    if (thread_index() < 2) t.totals[thread_index()] = 0;
    for (int expert = thread_index(); expert < s.experts; expert += thread_count()) {
      t.first_copy[expert] = UINT32_MAX;
      t.copies[expert] = 0;
    }
    sync_block();
    for (int slot = thread_index(); slot < s.slots; slot += thread_count()) {
      atomic_min(&t.first_copy[s.placement[slot]], slot);
      atomic_add(&t.copies[s.placement[slot]], 1);
      t.counts[slot] = 0;
    }
    sync_block();
    for (int slot = thread_index(); slot < s.slots; slot += thread_count()) {
      if (t.copies[s.placement[slot]] == 1) continue;
      int next = slot + 1;
      while (next < s.slots && s.placement[next] != s.placement[slot]) ++next;
      t.next_copy[slot] = next;
    }
    sync_block();
  }

  // Which copy gets a row changes no bits. Rows and steps take them in turn.
  static LOCKSTEP_DEVICE int choose_slot(const ChoiceSorting& s, const Tables& t, int choice) {
    const int row = choice / s.top_k;
    const float chosen = s.routes.row<float>(row)[choice % s.top_k];
    // After an abort a peer's rows hold anything.
    if (!(chosen >= 0 && chosen < static_cast<float>(s.experts))) return -1;
    const auto expert = static_cast<int>(chosen);
    uint32_t slot = t.first_copy[expert];
    for (uint32_t skip = (row + s.batch->number) % t.copies[expert]; skip > 0; --skip)
      slot = t.next_copy[slot];
    atomic_add(&t.counts[slot], 1);
    return static_cast<int>(slot);
  }

  static LOCKSTEP_DEVICE bool is_own(const ChoiceSorting& s, int slot) {
    return slot >= s.own_slots.first && slot < s.own_slots.first + s.own_slots.count;
  }

  static LOCKSTEP_DEVICE void list_jobs(const ChoiceSorting& s, const Tables& t, int slot) {
    const auto count = static_cast<int>(t.counts[slot]);
    s.load[slot] += count;
    if (!is_own(s, slot)) return;
    const auto first = static_cast<int>(t.counts[slot] = atomic_add(&t.totals[0], count));
    RowJob* job = s.job_list + atomic_add(&t.totals[1], ceil_div(count, s.tile_rows));
    for (int done = 0; done < count; done += s.tile_rows)
      *job++ = {slot - s.own_slots.first, {first + done, lesser(count - done, s.tile_rows)}};
  }

  static LOCKSTEP_DEVICE void run(const ChoiceSorting& s) {
    uint32_t* totals = &shared_memory<uint32_t>();
    uint32_t* by_slot = totals + 2 + 2 * s.experts;
    const Tables t{totals, totals + 2, totals + 2 + s.experts, by_slot, by_slot + s.slots};
    const int choices = (s.rows != nullptr ? s.rows->count : s.row_bound) * s.top_k;
    index_copies(s, t);
    for (int choice = thread_index(); choice < choices; choice += thread_count())
      s.slot_of_choice[choice] = choose_slot(s, t, choice);
    sync_block();
    for (int slot = thread_index(); slot < s.slots; slot += thread_count()) list_jobs(s, t, slot);
    sync_block();
    for (int choice = thread_index(); choice < choices; choice += thread_count()) {
      const int slot = s.slot_of_choice[choice];
      if (is_own(s, slot)) s.sorted_choices[atomic_add(&t.counts[slot], 1)] = choice;
    }
    if (thread_index() == 0) *s.jobs = {totals[1], s.job_list, s.sorted_choices};
  }
};

struct CombiningKernel : Kernel<128> {
  static LOCKSTEP_DEVICE void run(const ChoiceCombining& c) {
    const int pieces = ceil_div(c.out.width, kThreads);
    const int index = block_index() / pieces;
    const int column = block_index() % pieces * kThreads + thread_index();
    if (c.first + index >= c.own->count || column >= c.out.width) return;
    const int top_k = c.routes.width / 2;
    const float* weights = c.routes.row<float>(c.own->first + c.first + index) + top_k;
    int member = 0;
    while (column >= c.shares[member].first_column + c.shares[member].width) ++member;
    float sum = 0;
    LOCKSTEP_UNROLL_8
    for (int i = 0; i < top_k; ++i) {
      const int choice = index * top_k + i;
      const Share share = c.shares[c.run_of_slot[c.slot_of_choice[choice]] * c.run_size + member];
      const float* result = c.results + share.offset(c.count * top_k, choice);
      sum = fmaf(weights[i], result[column - share.first_column], sum);
    }
    c.out.row<float>(c.first + index)[column] = sum;
  }
};

}  // namespace

void route(Driver& driver, const Routing& routing, int rows) {
  launch<RoutingKernel>(driver, rows, routing,
                        sizeof(float) * (2 * routing.logits.width + routing.groups));
}

void pack_choices(Driver& driver, const ChoicePacking& packing) {
  launch<PackingKernel>(driver, packing.count, packing);
}

void sort_choices(Driver& driver, const ChoiceSorting& sorting) {
  const int tasks = greater(sorting.row_bound * sorting.top_k, sorting.slots);
  launch<SortingKernel>(driver, 1, sorting, SortingKernel::shared_bytes(sorting),
                        lesser(round_up(tasks, kLanes), SortingKernel::kThreads));
}

void combine_choices(Driver& driver, const ChoiceCombining& combining) {
  const int pieces = ceil_div(combining.out.width, CombiningKernel::kThreads);
  launch<CombiningKernel>(driver, int64_t{combining.count} * pieces, combining);
}

}  // namespace lockstep::gpu
