#include "kernels/attention_parts.h"
#include "kernels/hopper_ring.h"

namespace lockstep::gpu {
namespace {

constexpr int kStepKeys = 128;
constexpr int kStepBlocks = kStepKeys / kBlockTokens;
static_assert(kSpanKeys % kStepKeys == 0);

// Steps too lie at absolute positions.
LOCKSTEP_DEVICE int first_step_of(const AttentionItem& item) {
  return item.first_key / kStepKeys * kStepKeys;
}

struct MappedAttention {
  BoxMap cache;  // Its layers are the KV blocks.
  Attention attention;
};

// Two groups take 64 queries each, so that one's softmax runs beside the other's products. A third
// group loads, and is already at the next items while they compute.
//
// A group's registers hold 128 columns of sums, so at 256 the two take the same queries and half of
// the values each. Heads that are narrower than kDim are filled up with zeros as they are loaded.
template <int kDim>
struct HopperAttentionKernel : HopperKernel<3 * kGroupThreads, 1> {
  static constexpr int kWidth = kDim;
  static constexpr int kGroupValues = lesser(kDim, 128);
  static constexpr int kGroupsAcross = kDim / kGroupValues;
  static constexpr int kBundleQueries = 2 * kGroupRows / kGroupsAcross;
  static constexpr int kPanels = kDim / kPanelWidth;
  static constexpr int kTileSlots = kDim == 64 ? 6 : kDim == 128 ? 4 : 3;
  static constexpr int kQuerySlots = 2 / kGroupsAcross;
  static constexpr int kComputingWarps = 2 * kGroupWarps;

  using Tile = PanelLine[kPanels][kStepKeys];  // Of keys or of values.

  struct alignas(kPanelAlignment) Shared {
    Tile tiles[kTileSlots];
    PanelLine queries[kQuerySlots][kPanels][kBundleQueries];
    Query bundles[kQuerySlots][kBundleQueries];
    Ring<kTileSlots> tile_ring;
    Ring<kQuerySlots> query_ring;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  // A lane copies one KV block of each step. Outside the item it names none, and gets zeros.
  static LOCKSTEP_DEVICE void load_tiles(const MappedAttention& m, Shared& shared) {
    const Attention& a = m.attention;
    const int lane = lane_index();
    Turns turns(kTileSlots);
    prefetch_map(m.cache);
    for_each_task(a, [&](const AttentionItem& item, int kv_head) {
      for (int key = first_step_of(item); key < item.end_key; key += kStepKeys) {
        const int own_key = key + lane * kBlockTokens;
        const bool has_block =
            lane < kStepBlocks && own_key >= item.first_key && own_key < item.end_key;
        const int block = has_block ? find_block(a, item, own_key) : -1;
        await_previous_kernel();
        for (int is_values = 0; is_values < 2; ++is_values) {
          const int slot = turns.next_free(shared.tile_ring);
          Barrier& filled = shared.tile_ring.filled[slot];
          if (lane == 0) arrive_expecting(filled, sizeof(Tile));
          for (int panel = 0; panel < kPanels && lane < kStepBlocks; ++panel) {
            copy_box(shared.tiles[slot][panel][lane * kBlockTokens], m.cache, panel * kPanelWidth,
                     (2 * kv_head + is_values) * kBlockTokens, block, filled);
          }
        }
      }
    });
  }

  // Half of a bundle. Lines without a query keep what they held, which reaches no other line's
  // result.
  static LOCKSTEP_DEVICE void load_queries(const Attention& a, Shared& shared, int half) {
    constexpr int kVectors = kDim / 8;
    constexpr int kLines = kBundleQueries / 2;
    const int first = half * kLines;
    Turns turns(kQuerySlots);
    for_each_task(a, [&](const AttentionItem& item, int kv_head) {
      const int slot = turns.next_free(shared.query_ring);
      Query* bundle = shared.bundles[slot];
      for (int i = first + lane_index(); i < first + kLines; i += kLanes)
        bundle[i] = find_query(a, item, kv_head, i);
      sync_warp();
      await_previous_kernel();
      const int end = lesser(item.queries.count, first + kLines);
      const int vector = lane_index() % kVectors;
      for (int i = first + lane_index() / kVectors; i < end; i += kLanes / kVectors) {
        if (bundle[i].last_key < 0) continue;
        fetch_vector(panel_vector(shared.queries[slot][vector / 8], i, vector % 8),
                     input_of(a, bundle[i]), 8 * vector, a.cache.shape.head_dim);
      }
      commit_copies();
      wait_copies<0>();
      publish_writes();
      arrive(shared.query_ring.filled[slot]);
    });
  }

  // A lane's part of one item. It has two queries, eight apart: the "halves". In each four of its
  // scores and sums, the first two are of one half and the others of the other.
  struct Walk {
    const Attention& a;
    Shared& shared;
    Turns& turns;
    const Query* queries;
    Operand inputs;
    int first_column;
    int last_keys[2] = {queries[0].last_key, queries[8].last_key};
    float sums[kGroupValues / 2] = {};
    float merged_sums[kGroupValues / 2] = {};
    Softmax span[2] = {};  // Its totals are this lane's share.
    Softmax merged[2] = {};

    using Scores = float[kStepKeys / 2];
    using Weights = uint32_t[kStepKeys / 16][4];

    LOCKSTEP_DEVICE int column(int i) const {
      return first_column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    }

    LOCKSTEP_DEVICE void score(Scores& scores) {
      const int slot = turns.next_filled(shared.tile_ring);
      const Operand keys(shared.tiles[slot]);
      begin_products();
      LOCKSTEP_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        const int at = step % 4 * 32;
        multiply_async(scores, inputs + (step / 4 * kBundleQueries * kLineBytes + at),
                       keys + (step / 4 * kStepKeys * kLineBytes + at), step > 0);
      }
      commit_products();
      wait_products<0>();
      pin(scores);
      shared.tile_ring.free(slot);
    }

    LOCKSTEP_DEVICE void mask(Scores& scores, int first_key) const {
      const int first = first_key + lane_index() % 4 * 2;
      const int seen[2] = {last_keys[0] - first, last_keys[1] - first};
      const uint32_t reach = reach_of(a);
      LOCKSTEP_UNROLL
      for (int i = 0; i < kStepKeys / 2; ++i)
        if (is_hidden(seen[i / 2 % 2] - (i / 4 * 8 + i % 2), reach)) scores[i] = -INFINITY;
    }

    LOCKSTEP_DEVICE float raised_shift(const Scores& scores, int half, float scale) const {
      float bests[2] = {-INFINITY, -INFINITY};
      LOCKSTEP_UNROLL
      for (int i = 0; i < kStepKeys / 4; ++i)
        bests[i % 2] = maximum(bests[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
      float best = maximum(bests[0], bests[1]);
      best = maximum(best, shuffle_xor(best, 1));
      best = maximum(best, shuffle_xor(best, 2));
      return maximum(span[half].shift, ceilf(best * scale));
    }

    LOCKSTEP_DEVICE void rescale(int half, float shift) {
      const float factor = two_to_the(span[half].shift - shift);
      span[half].total *= factor;
      LOCKSTEP_UNROLL
      for (int i = 0; i < kGroupValues / 4; ++i) sums[i / 2 * 4 + 2 * half + i % 2] *= factor;
    }

    // Masked keys get the weight 0, and a step of them leaves every bit of the state as it is. So
    // does a factor of 1, and what a warp skips for all its queries changes none of them.
    LOCKSTEP_DEVICE void weigh(Weights& weights, Scores& scores, int first_key) {
      const float scale = exponent_scale(a);
      if (a.soft_cap > 0) {
        LOCKSTEP_UNROLL
        for (float& score : scores) score = capped(a, score);
      }
      if (hides_some(a, last_keys, first_key, kStepKeys)) mask(scores, first_key);
      const float shifts[2] = {raised_shift(scores, 0, scale), raised_shift(scores, 1, scale)};
      if (first_key % kSpanKeys != 0 &&
          ballot(shifts[0] != span[0].shift || shifts[1] != span[1].shift) != 0) {
        rescale(0, shifts[0]);
        rescale(1, shifts[1]);
      }
      span[0].shift = shifts[0];
      span[1].shift = shifts[1];
      LOCKSTEP_UNROLL
      for (int i = 0; i < kStepKeys / 4; ++i) {
        const float shift = shifts[i % 2];
        const uint32_t pair = pack_bf16(rough_two_to_the(fmaf(scores[2 * i], scale, -shift)),
                                        rough_two_to_the(fmaf(scores[2 * i + 1], scale, -shift)));
        weights[i / 4][i % 4] = pair;
        // As rounded, so that a query with one key gets that key's very value.
        span[i % 2].total += float_of(pair << 16) + float_of(pair & 0xffff0000);
      }
    }

    // The slots after an item's last key may hold NaN, which even a weight of 0 would spread. Each
    // warp clears them all, and so need not wait for another.
    static LOCKSTEP_DEVICE void clear_unwritten(PanelLine (*values)[kStepKeys], int written) {
      for (int i = 8 * written + lane_index(); i < 8 * round_up(written, kBlockTokens);
           i += kLanes) {
        LOCKSTEP_UNROLL
        for (int panel = 0; panel < kPanels / kGroupsAcross; ++panel)
          values[panel][i / 8][i % 8] = {};
      }
      publish_writes();
      sync_warp();
    }

    LOCKSTEP_DEVICE void add_values(const Weights& weights, int first_key, int end_key) {
      const int slot = turns.next_filled(shared.tile_ring);
      auto* panels = shared.tiles[slot] + first_column / kPanelWidth;
      if (end_key - first_key < kStepKeys) clear_unwritten(panels, end_key - first_key);
      const Operand values(panels, kStepKeys * kLineBytes);
      pin(sums);
      begin_products();
      LOCKSTEP_UNROLL
      for (int step = 0; step < kStepKeys / 16; ++step) {
        multiply_held_async(sums, weights[step], values + step * 16 * kLineBytes,
                            step > 0 || first_key % kSpanKeys != 0);
      }
      commit_products();
      wait_products<0>();
      pin(sums);
      shared.tile_ring.free(slot);
    }

    LOCKSTEP_DEVICE void take_step(int first_key, int end_key) {
      Scores scores;
      score(scores);
      Weights weights;
      weigh(weights, scores, first_key);
      add_values(weights, first_key, end_key);
    }

    LOCKSTEP_DEVICE Softmax end_span(int half) {
      Softmax whole = span[half];
      span[half] = {};
      whole.total += shuffle_xor(whole.total, 1);
      whole.total += shuffle_xor(whole.total, 2);
      return whole;
    }

    LOCKSTEP_DEVICE void merge_span() {
      const Merge merges[2] = {{merged[0], end_span(0)}, {merged[1], end_span(1)}};
      LOCKSTEP_UNROLL
      for (int i = 0; i < kGroupValues / 2; ++i)
        merged_sums[i] = merges[i / 2 % 2](merged_sums[i], sums[i]);
    }

    // Merging a first span changes none of its bits, so that of a split item is stored as merged.
    LOCKSTEP_DEVICE void store(int half, const AttentionItem& item) const {
      if (last_keys[half] < 0) return;
      if (item.is_split) {
        Vector<float>* partial = partial_of(a, queries[8 * half], item.first_key / kSpanKeys);
        if (column(0) == 0) partial[0] = {{merged[half].shift, merged[half].total}};
        LOCKSTEP_UNROLL
        for (int i = 2 * half; i < kGroupValues / 2; i += 4) {
          *reinterpret_cast<FloatPair*>(reinterpret_cast<float*>(partial + 1) + column(i)) = {
              merged_sums[i], merged_sums[i + 1]};
        }
        return;
      }
      Bf16* out = output_of(a, queries[8 * half]);
      const float factor = output_factor(a, queries[8 * half], merged[half]);
      LOCKSTEP_UNROLL
      for (int i = 2 * half; i < kGroupValues / 2; i += 4) {
        if (column(i) >= a.cache.shape.head_dim) continue;
        *reinterpret_cast<uint32_t*>(out + column(i)) =
            pack_bf16(merged_sums[i] * factor, merged_sums[i + 1] * factor);
      }
    }

    LOCKSTEP_DEVICE void run(const AttentionItem& item) {
      for (int key = first_step_of(item); key < item.end_key; key += kStepKeys) {
        take_step(key, item.end_key);
        if (key + kStepKeys >= item.end_key || (key + kStepKeys) % kSpanKeys == 0) merge_span();
      }
      store(0, item);
      store(1, item);
    }
  };

  static LOCKSTEP_DEVICE void compute(const Attention& a, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const int first_query = group / kGroupsAcross * kGroupRows;
    const int own_query = first_query + warp % kGroupWarps * 16 + lane_index() / 4;
    Turns query_turns(kQuerySlots);
    Turns turns(kTileSlots);
    for_each_task(a, [&](const AttentionItem& item, int /*kv_head*/) {
      const int slot = query_turns.next_filled(shared.query_ring);
      if (uniform(item.queries.count) > first_query) {
        Walk{a,
             shared,
             turns,
             &shared.bundles[slot][own_query],
             Operand(shared.queries[slot][0][first_query]),
             group % kGroupsAcross * kGroupValues}
            .run(item);
      } else {
        for (int i = 2 * ceil_div(item.end_key - first_step_of(item), kStepKeys); i > 0; --i)
          shared.tile_ring.free(turns.next_filled(shared.tile_ring));
      }
      sync_warp();
      shared.query_ring.free(slot);
    });
  }

  static LOCKSTEP_DEVICE void run(const MappedAttention& m) {
    auto& shared = shared_memory<Shared>();
    shared.tile_ring.init(1, kComputingWarps);
    shared.query_ring.init(2 * kLanes, kComputingWarps);
    sync_block();
    const int warp = uniform(warp_index());
    if (warp < kComputingWarps) {
      raise_registers_to<232>();
      compute(m.attention, shared, warp);
    } else {
      lower_registers_to<40>();
      const int loader = warp - kComputingWarps;
      if (loader < 2) load_queries(m.attention, shared, loader);
      if (loader == 2) load_tiles(m, shared);
      await_previous_kernel();
      admit_next_kernel();
    }
  }
};

template <typename Visit>
auto with_hopper_kernel(const Attention& attention, const Visit& visit) {
  const int dim = attention.cache.shape.head_dim;
  if (dim <= 64) return visit(HopperAttentionKernel<64>());
  if (dim <= 128) return visit(HopperAttentionKernel<128>());
  return visit(HopperAttentionKernel<256>());
}

}  // namespace

bool suits_hopper(const Driver& driver, const Attention& attention) {
  const KvShape& shape = attention.cache.shape;
  return driver.properties().is_hopper && shape.latent_dim == 0 && shape.head_dim >= kPanelWidth &&
         shape.head_dim % 8 == 0;
}

AttentionShape shape_on_hopper(const Driver& driver, const Attention& attention) {
  return with_hopper_kernel(attention, [&]<typename K>(K) {
    return AttentionShape{.bundle_queries = K::kBundleQueries,
                          .blocks = driver.properties().multiprocessors,
                          .partial_vectors = 1 + K::kWidth / 4};
  });
}

void attend_on_hopper(Driver& driver, const Attention& attention) {
  const KvView& cache = attention.cache;
  const BoxMap map = driver.map_boxes({.start = reinterpret_cast<const Bf16*>(cache.start),
                                       .columns = cache.shape.head_dim,
                                       .lines = 2 * kBlockTokens * cache.shape.heads,
                                       .layers = INT32_MAX,
                                       .line_bytes = sizeof(Bf16) * cache.stride(),
                                       .layer_bytes = cache.block_stride,
                                       .box_lines = kBlockTokens});
  with_hopper_kernel(attention, [&]<typename K>(K) {
    launch<K>(driver, shape_on_hopper(driver, attention).blocks, MappedAttention{map, attention},
              sizeof(typename K::Shared));
  });
}

}  // namespace lockstep::gpu
