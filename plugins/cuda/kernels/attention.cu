#include "kernels/attention_parts.h"

namespace lockstep::gpu {
namespace {

LOCKSTEP_DEVICE void fetch_query(Vector<Bf16>* to, const Attention& a, const Query& query, int at) {
  const Bf16* head = input_of(a, query);
  const int width = query.last_key >= 0 ? a.cache.shape.head_dim : 0;
  if (a.query_stride % 8 == 0) return fetch_vector(to, head, at, width);
  for (int i = 0; i < 8; ++i) to->at[i] = at + i < width ? head[at + i] : Bf16{0};
}

// Four warps share the loads of a KV block. Each takes 16 queries and kWarpValues of the columns.
template <int kKeyDim, int kWarpValues, int kWarpsAcross, bool kIsLatent, int kStages, int kBlocks>
struct AttentionKernel : Kernel<4 * kLanes, kBlocks> {
  using AttentionKernel::Kernel::kThreads;
  static constexpr int kQueries = 16 * 4 / kWarpsAcross;
  static constexpr int kValueDim = kWarpValues * kWarpsAcross;
  static constexpr int kVectors = kKeyDim / 8;
  static constexpr int kGroups = kWarpValues / 8;
  static constexpr bool kHoldsQueries = kKeyDim <= 128;
  static constexpr int kStageLines = kIsLatent ? kBlockTokens : 2 * kBlockTokens;

  struct Shared {
    Line<kKeyDim> queries[kQueries];
    Line<kKeyDim> blocks[kStages][kStageLines];
    Query bundle[kQueries];
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  // A lane's part of one item. It has two queries, eight apart: the "halves".
  struct Walk {
    const Attention& a;
    Shared& shared;
    int first_query;
    int first_column;
    int last_keys[2];
    uint32_t queries[kHoldsQueries ? kKeyDim / 16 : 1][4];
    float sums[kGroups + 1][4] = {};  // The last group has values of 1, and so the weights' total.
    float shifts[2] = {kNoShift, kNoShift};
    Softmax merged[2];

    // Blocks start at different warps, so that those of one multiprocessor use all its cores.
    LOCKSTEP_DEVICE Walk(const Attention& attention, Shared& memory)
        : a(attention),
          shared(memory),
          first_query((warp_index() + block_index()) % 4 / kWarpsAcross * 16),
          first_column((warp_index() + block_index()) % kWarpsAcross * kWarpValues),
          last_keys{query(0).last_key, query(1).last_key} {}

    LOCKSTEP_DEVICE const Query& query(int half) const {
      return shared.bundle[first_query + lane_index() / 4 + 8 * half];
    }

    LOCKSTEP_DEVICE int column(int group) const {
      return first_column + 8 * group + lane_index() % 4 * 2;
    }

    LOCKSTEP_DEVICE void load_queries(uint32_t (&out)[4], int step) const {
      const int lane = lane_index();
      load_matrices(out, &shared.queries[first_query + lane % 16][2 * step + lane / 16]);
    }

    LOCKSTEP_DEVICE void hold_queries() {
      if constexpr (kHoldsQueries) {
        LOCKSTEP_UNROLL
        for (int step = 0; step < kKeyDim / 16; ++step) load_queries(queries[step], step);
      }
    }

    LOCKSTEP_DEVICE void score(float (&scores)[4][4], const Line<kKeyDim>* keys) {
      const int lane = lane_index();
      LOCKSTEP_UNROLL
      for (int step = 0; step < kKeyDim / 16; ++step) {
        uint32_t(&q)[4] = queries[kHoldsQueries ? step : 0];
        if constexpr (!kHoldsQueries) load_queries(q, step);
        LOCKSTEP_UNROLL
        for (int j = 0; j < 2; ++j) {
          uint32_t k[4];
          load_matrices(k, &keys[16 * j + lane / 16 * 8 + lane % 8][2 * step + lane / 8 % 2]);
          mma(scores[2 * j], q, k[0], k[1]);
          mma(scores[2 * j + 1], q, k[2], k[3]);
        }
      }
    }

    LOCKSTEP_DEVICE void mask(float (&scores)[4][4], int first_key) const {
      const uint32_t reach = reach_of(a);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        if (is_hidden(last_keys[i / 2 % 2] - key, reach)) scores[i / 4][i % 4] = -INFINITY;
      }
    }

    LOCKSTEP_DEVICE float raised_shift(const float (&scores)[4][4], int half, float scale) const {
      float best = -INFINITY;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) best = maximum(best, scores[i / 2][2 * half + i % 2]);
      best = maximum(best, shuffle_xor(best, 1));
      best = maximum(best, shuffle_xor(best, 2));
      return maximum(shifts[half], ceilf(best * scale));
    }

    LOCKSTEP_DEVICE void rescale(int half, float shift) {
      const float factor = two_to_the(shifts[half] - shift);
      shifts[half] = shift;
      LOCKSTEP_UNROLL
      for (int i = 0; i < 2 * (kGroups + 1); ++i) sums[i / 2][2 * half + i % 2] *= factor;
    }

    // Masked keys get the weight 0, and a block of them leaves every bit of the state as it is. So
    // does a factor of 1, and what a warp skips for all its queries changes none of them.
    LOCKSTEP_DEVICE void weigh(uint32_t (&weights)[2][4], float (&scores)[4][4], int first_key) {
      const float scale = exponent_scale(a);
      if (a.soft_cap > 0) {
        LOCKSTEP_UNROLL
        for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] = capped(a, scores[i / 4][i % 4]);
      }
      if (hides_some(a, last_keys, first_key, kBlockTokens)) mask(scores, first_key);
      const float raised[2] = {raised_shift(scores, 0, scale), raised_shift(scores, 1, scale)};
      if (ballot(raised[0] != shifts[0] || raised[1] != shifts[1]) != 0) {
        rescale(0, raised[0]);
        rescale(1, raised[1]);
      }
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float* pair = &scores[i / 2][i % 2 * 2];
        weights[i / 4][i % 4] = pack_bf16(rough_two_to_the(fmaf(pair[0], scale, -shifts[i % 2])),
                                          rough_two_to_the(fmaf(pair[1], scale, -shifts[i % 2])));
      }
    }

    LOCKSTEP_DEVICE void take_block(const Line<kKeyDim>* keys, int first_key) {
      if (ballot(first_key <= greater(last_keys[0], last_keys[1])) == 0) return;
      float scores[4][4] = {};
      score(scores, keys);
      uint32_t weights[2][4];
      weigh(weights, scores, first_key);

      constexpr uint32_t kOnes = 0x3f803f80;
      const Line<kKeyDim>* values = keys + (kStageLines - kBlockTokens) + lane_index() % 16;
      const int first_vector = first_column / 8 + lane_index() / 16;
      LOCKSTEP_UNROLL
      for (int step = 0; step < 2; ++step) {
        mma(sums[kGroups], weights[step], kOnes, kOnes);
        LOCKSTEP_UNROLL
        for (int group = 0; group < kGroups; group += 2) {
          uint32_t v[4];
          load_matrices_transposed(v, &values[16 * step][first_vector + group]);
          mma(sums[group], weights[step], v[0], v[1]);
          mma(sums[group + 1], weights[step], v[2], v[3]);
        }
      }
    }

    LOCKSTEP_DEVICE Softmax end_span(int half) {
      const Softmax span{shifts[half], sums[kGroups][2 * half]};
      shifts[half] = kNoShift;
      sums[kGroups][2 * half] = sums[kGroups][2 * half + 1] = 0;
      return span;
    }

    LOCKSTEP_DEVICE void store_partials(int span_index) {
      LOCKSTEP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Softmax softmax = end_span(half);
        if (last_keys[half] < 0) continue;
        float* partial = reinterpret_cast<float*>(partial_of(a, query(half), span_index));
        LOCKSTEP_UNROLL
        for (int i = 0; i < 2 * kGroups; ++i)
          partial[4 + column(i / 2) + i % 2] = sums[i / 2][2 * half + i % 2];
        if (column(0) != 0) continue;
        partial[0] = softmax.shift;
        partial[1] = softmax.total;
      }
    }

    // Between spans the merged sums wait in the L2 cache, which costs no registers.
    LOCKSTEP_DEVICE void merge_span(bool is_first, bool is_last) {
      const Merge merges[2] = {{merged[0], end_span(0)}, {merged[1], end_span(1)}};
      const float factors[2] = {output_factor(a, query(0), merged[0]),
                                output_factor(a, query(1), merged[1])};
      Vector<float>* totals = reinterpret_cast<Vector<float>*>(a.totals) +
                              block_index() * kGroups * kThreads + thread_index();
      if (greater(last_keys[0], last_keys[1]) < 0) return;
      LOCKSTEP_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        Vector<float> total = is_first ? Vector<float>{} : totals[group * kThreads];
        LOCKSTEP_UNROLL
        for (int i = 0; i < 4; ++i) {
          total.at[i] = merges[i / 2](total.at[i], sums[group][i]);
          sums[group][i] = 0;
          if (is_last && last_keys[i / 2] >= 0)
            store_output(a, query(i / 2), column(group) + i % 2, total.at[i], factors[i / 2]);
        }
        if (!is_last) totals[group * kThreads] = total;
      }
    }
  };

  // Loads an item's KV blocks in order, with zeros for the slots that may be unwritten.
  struct Loader {
    const Attention& a;
    const AttentionItem& item;
    int kv_head;
    int key = item.first_key;
    int block = next_block();  // Looked up one turn early, so that no copy waits for the table.

    LOCKSTEP_DEVICE int next_block() const {
      return key < item.end_key ? find_block(a, item, key) : 0;
    }

    LOCKSTEP_DEVICE void start_next(Line<kKeyDim>* lines) {
      if (key < item.end_key) {
        const Bf16* rows = a.cache.key(block, kv_head, 0);
        LOCKSTEP_UNROLL
        for (int turn = 0; turn < kStageLines * kVectors / kThreads; ++turn) {
          const int i = turn * kThreads + thread_index();
          const int line = i / kVectors;
          const int width = key + line % kBlockTokens < item.end_key ? a.cache.shape.head_dim : 0;
          fetch_vector(&lines[line][i % kVectors], rows + line * a.cache.stride(), i % kVectors * 8,
                       width);
        }
      }
      commit_copies();
      key += kBlockTokens;
      block = next_block();
    }
  };

  static LOCKSTEP_DEVICE void run_item(const Attention& a, const AttentionItem& item, int kv_head) {
    Shared& shared = shared_memory<Shared>();
    Loader loader{a, item, kv_head};
    if (thread_index() < kQueries)
      shared.bundle[thread_index()] = find_query(a, item, kv_head, thread_index());
    sync_block();
    for (int i = thread_index(); i < kQueries * kVectors; i += kThreads) {
      fetch_query(&shared.queries[i / kVectors][i % kVectors], a, shared.bundle[i / kVectors],
                  i % kVectors * 8);
    }
    for (int stage = 0; stage < kStages - 1; ++stage) loader.start_next(shared.blocks[stage]);

    Walk walk(a, shared);
    for (int turn = 0, key = item.first_key; key < item.end_key; ++turn, key += kBlockTokens) {
      wait_copies<kStages - 2>();
      sync_block();
      loader.start_next(shared.blocks[(turn + kStages - 1) % kStages]);
      if (turn == 0) walk.hold_queries();
      walk.take_block(shared.blocks[turn % kStages], key);
      const bool is_last = key + kBlockTokens >= item.end_key;
      if (!item.is_split && (is_last || (key + kBlockTokens) % kSpanKeys == 0))
        walk.merge_span(key / kSpanKeys == item.first_key / kSpanKeys, is_last);
    }
    if (item.is_split) walk.store_partials(item.first_key / kSpanKeys);
    sync_block();
  }

  static LOCKSTEP_DEVICE void run(const Attention& a) {
    for_each_task(a, [&](const AttentionItem& item, int kv_head) { run_item(a, item, kv_head); });
  }
};

// A thread merges the spans of four sums of a split query.
struct SpanMergeKernel : EarlyKernel<256> {
  static LOCKSTEP_DEVICE void merge(const Attention& a, const Query& query, int vector) {
    const Vector<float>* partial = partial_of(a, query, 0);
    const int64_t stride = a.heads * a.partial_vectors;
    await_previous_kernel();
    Softmax merged;
    Vector<float> total = {};
    const int first_span = first_key(query.last_key, a.cache.window) / kSpanKeys;
    LOCKSTEP_UNROLL_8
    for (int span = first_span; span <= query.last_key / kSpanKeys; ++span) {
      const Vector<float> softmax = partial[span * stride];
      const Vector<float> sums = partial[span * stride + 1 + vector];
      const Merge merge(merged, {softmax.at[0], softmax.at[1]});
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) total.at[i] = merge(total.at[i], sums.at[i]);
    }
    const float factor = output_factor(a, query, merged);
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i) store_output(a, query, 4 * vector + i, total.at[i], factor);
  }

  static LOCKSTEP_DEVICE void run(const Attention& a) {
    const int vectors = a.partial_vectors - 1;
    for (int i = block_index() * kThreads + thread_index();
         i < a.work->split_row_count * a.heads * vectors; i += block_count() * kThreads) {
      const int row = a.work->split_rows[i / vectors / a.heads];
      merge(a, {row, i / vectors % a.heads, a.batch->positions[row]}, i % vectors);
    }
    await_previous_kernel();
  }
};

template <typename Visit>
void with_kernel(const KvShape& shape, const Visit& visit) {
  const int keys = shape.head_dim;
  if (shape.latent_dim > 0) {
    if (keys <= 64) return visit(AttentionKernel<64, 16, 4, true, 3, 4>());
    if (keys <= 576 && shape.latent_dim <= 512)
      return visit(AttentionKernel<576, 128, 4, true, 2, 2>());
    throw InvalidArgument(
        "the platform cuda takes latents up to 512 wide, and 576 with their keys");
  }
  if (keys <= 32) return visit(AttentionKernel<32, 32, 1, false, 4, 4>());
  if (keys <= 64) return visit(AttentionKernel<64, 64, 1, false, 4, 3>());
  if (keys <= 128) return visit(AttentionKernel<128, 128, 1, false, 3, 2>());
  if (keys <= 256) return visit(AttentionKernel<256, 128, 2, false, 2, 2>());
  throw InvalidArgument("the platform cuda takes a head_dim up to 256, not " +
                        std::to_string(keys));
}

}  // namespace

void check_head_size(const KvShape& shape) {
  with_kernel(shape, [](auto /*kernel*/) {});
}

AttentionShape shape_of(const Driver& driver, const Attention& attention) {
  if (!(attention.scale > 0))
    throw InvalidArgument("the platform cuda needs a positive attention scale");
  AttentionShape shape;
  with_kernel(attention.cache.shape, [&]<typename K>(K) {
    const int blocks = K::kResidentBlocks * driver.properties().multiprocessors;
    shape = {.bundle_queries = K::kQueries,
             .blocks = blocks,
             .totals_bytes = sizeof(Vector<float>) * blocks * K::kGroups * K::kThreads,
             .partial_vectors = 1 + K::kValueDim / 4};
  });
  if (suits_hopper(driver, attention)) shape = shape_on_hopper(driver, attention);
  shape.partial_bytes = sizeof(Vector<float>) * attention.heads * shape.partial_vectors;
  return shape;
}

void attend(Driver& driver, Attention attention, int rows) {
  const AttentionShape shape = shape_of(driver, attention);
  attention.partial_vectors = shape.partial_vectors;
  if (suits_hopper(driver, attention)) {
    attend_on_hopper(driver, attention);
  } else {
    with_kernel(attention.cache.shape, [&]<typename K>(K) {
      launch<K>(driver, shape.blocks, attention, sizeof(typename K::Shared));
    });
  }
  if (!attention.is_causal) return;
  const int64_t threads = int64_t{rows} * attention.heads * (shape.partial_vectors - 1);
  launch<SpanMergeKernel>(driver,
                          lesser<int64_t>(ceil_div(threads, SpanMergeKernel::kThreads),
                                          4 * driver.properties().multiprocessors),
                          attention);
}

}  // namespace lockstep::gpu
