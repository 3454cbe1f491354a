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
                                  float inverse_total) {
  if (column < a.cache.value_dim()) output_of(a, query)[column] = to_bf16(sum * inverse_total);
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
