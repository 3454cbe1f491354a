#pragma once

// What the kernels of attention have in common.

#include "kernels/arithmetic.h"
#include "kernels/attention.h"

namespace lockstep::gpu {

/// Finite, so that a masked score less the shift is no NaN.
inline constexpr float kNoShift = -1e30F;

/// The state of a softmax. Its weights are 2^(score - shift), and the shift is a whole number, so
/// that every rescaling is exact.
struct Softmax {
  float shift = kNoShift;
  float total = 0;
};

/// Adds a span to those before it: first their softmax, and then each sum with operator().
struct Merge {
  float earlier_factor;
  float span_factor;

  LOCKSTEP_DEVICE Merge(Softmax& earlier, Softmax span) {
    const float shift = maximum(earlier.shift, span.shift);
    earlier_factor = two_to_the(earlier.shift - shift);
    span_factor = two_to_the(span.shift - shift);
    earlier = {shift, (*this)(earlier.total, span.total)};
  }

  LOCKSTEP_DEVICE float operator()(float earlier, float span) const {
    return fmaf(span, span_factor, earlier * earlier_factor);
  }
};

struct Query {
  int row = 0;
  int head = 0;
  int last_key = -1;  ///< Below 0 where the bundle has no query.
};

/// A query sees a key if its own last key lies less than this far after it. As an unsigned number,
/// the distance to a key in its future is too large as well.
LOCKSTEP_DEVICE uint32_t reach_of(const Attention& a) {
  return a.cache.window > 0 ? a.cache.window : INT32_MAX;
}

LOCKSTEP_DEVICE bool is_hidden(int distance, uint32_t reach) {
  return static_cast<uint32_t>(distance) >= reach;
}

/// Whether any of the warp's queries, of which a lane has two, lacks any of `count` keys.
LOCKSTEP_DEVICE bool hides_some(const Attention& a, const int (&last_keys)[2], int key, int count) {
  return ballot(key + count - 1 > lesser(last_keys[0], last_keys[1]) ||
                is_hidden(greater(last_keys[0], last_keys[1]) - key, reach_of(a))) != 0;
}

/// What capped scores become, in units of the cap. It is within 3e-7 of the tanh.
LOCKSTEP_DEVICE float capped(const Attention& a, float score) {
  return fmaf(2.0F, rough_sigmoid(score * (2 * a.scale / a.soft_cap)), -1.0F);
}

/// Takes a score, capped if there is a cap, to the power of two that is its weight.
LOCKSTEP_DEVICE float exponent_scale(const Attention& a) {
  return (a.soft_cap > 0 ? a.soft_cap : a.scale) * kLog2E;
}

/// Takes a query's merged sums to its output. A sink is a last span, whose values are 0.
LOCKSTEP_DEVICE float output_factor(const Attention& a, const Query& query, Softmax merged) {
  if (a.sinks == nullptr) return 1 / merged.total;
  const float exponent = maximum(a.sinks[query.head] * kLog2E, kNoShift);
  const Merge merge(merged, {ceilf(exponent), two_to_the(exponent - ceilf(exponent))});
  return merge.earlier_factor / merged.total;
}

LOCKSTEP_DEVICE Query find_query(const Attention& a, const AttentionItem& item, int kv_head,
                                 int i) {
  if (i >= item.queries.count) return {};
  const int index = item.queries.first + i;
  const int group_start = kv_head * a.group_size - a.first_head;
  const int head = greater(group_start, 0) + index % a.queries_per_row();
  if (head >= lesser(group_start + a.group_size, a.heads)) return {};
  const int row = a.work->members[item.first_member + index / a.queries_per_row()];
  return {row, head, a.is_causal ? a.batch->positions[row] : item.end_key - 1};
}

/// The KV block that holds a key of the item.
LOCKSTEP_DEVICE int find_block(const Attention& a, const AttentionItem& item, int key) {
  if (!a.is_causal) return key / kBlockTokens;
  return a.batch->block_table[item.table_offset + key / kBlockTokens];
}

LOCKSTEP_DEVICE const Bf16* input_of(const Attention& a, const Query& query) {
  return a.queries.row<Bf16>(query.row) + query.head * a.query_stride;
}

LOCKSTEP_DEVICE Bf16* output_of(const Attention& a, const Query& query) {
  return a.out.row<Bf16>(query.row) + query.head * a.out_stride;
}

LOCKSTEP_DEVICE void store_output(const Attention& a, const Query& query, int column, float sum,
                                  float factor) {
  if (column < a.cache.value_dim()) output_of(a, query)[column] = to_bf16(sum * factor);
}

LOCKSTEP_DEVICE Vector<float>* partial_of(const Attention& a, const Query& query, int span) {
  const int64_t partial = a.work->first_partials[query.row] + span;
  return reinterpret_cast<Vector<float>*>(a.partials) +
         (partial * a.heads + query.head) * a.partial_vectors;
}

/// Visits the items and KV heads that are this block's. Items come longest first, so blocks take
/// them forwards and backwards in turn.
template <typename Visit>
LOCKSTEP_DEVICE void for_each_task(const Attention& a, Visit visit) {
  const int kv_heads = a.cache.shape.heads;
  for (int round = 0;; ++round) {
    const int place = round % 2 == 0 ? block_index() : block_count() - 1 - block_index();
    const int task = round * block_count() + place;
    if (task >= a.work->count * kv_heads) return;
    visit(AttentionItem(a.work->items[task / kv_heads]), task % kv_heads);
  }
}

/// Hopper has a kernel of its own for the usual sizes of heads. Its bits are its own too, so it
/// takes either all of a model's attention or none.
bool suits_hopper(const Driver& driver, const Attention& attention);
AttentionShape shape_on_hopper(const Driver& driver, const Attention& attention);
void attend_on_hopper(Driver& driver, const Attention& attention);

}  // namespace lockstep::gpu
