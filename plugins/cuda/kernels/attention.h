#pragma once

#include "kernels/kv_cache.h"

namespace lockstep::gpu {

/// Keys are cut into spans at absolute positions. A query walks each span's keys in order,
/// starting from zero, and its spans are then merged in order. So its bits are the same whether one
/// block of threads takes all its spans, or each span goes to another.
inline constexpr int kSpanKeys = 256;

/// A bundle of queries, and the keys that it walks. A query is a row's head: the heads of one KV
/// head follow one another, and then come those of the next row.
struct AttentionItem {
  int32_t first_member = 0;  ///< In AttentionWork::members.
  RowRange queries;          ///< Counted from that member's first.
  int32_t table_offset = 0;
  int32_t first_key = 0;  ///< The start of a KV block. No kernel reads an earlier one.
  int32_t end_key = 0;
  bool is_split = false;  ///< It has one of its queries' spans, and other items have the rest.
};

struct AttentionWork {
  int32_t count = 0;
  const AttentionItem* items = nullptr;
  const int32_t* members = nullptr;         ///< Rows.
  const int32_t* first_partials = nullptr;  ///< For each split row, where span 0 would be.
  int32_t split_row_count = 0;
  const int32_t* split_rows = nullptr;
};

struct Attention {
  const DeviceBatch* batch = nullptr;
  const AttentionWork* work = nullptr;
  KvView cache;
  Matrix queries;  ///< These two are bfloat16.
  Matrix out;
  int query_stride = 0;  ///< From one head to the next.
  int out_stride = 0;
  int heads = 0;
  int first_head = 0;  ///< As in op::PagedAttention.
  int group_size = 1;
  float scale = 1;
  float soft_cap = 0;
  const float* sinks = nullptr;
  /// If not, every query sees all keys of its item, and the blocks lie in order.
  bool is_causal = true;

  float* totals = nullptr;    ///< AttentionShape::totals_bytes
  float* partials = nullptr;  ///< AttentionShape::partial_bytes for each split row and span.
  int partial_vectors = 0;    ///< Set by attend().

  /// The queries that each row has in a bundle. A rank may lack some heads of a group.
  constexpr int queries_per_row() const { return lesser(group_size, heads); }
};

/// What the kernel for some heads needs.
struct AttentionShape {
  int bundle_queries = 0;
  int blocks = 0;  ///< Its grid, whatever the batch.
  size_t totals_bytes = 0;
  int partial_vectors = 0;  ///< Of a query after one span: one with its softmax, and then its sums.
  size_t partial_bytes = 0;
};

/// These throw InvalidArgument if the heads are too large.
void check_head_size(const KvShape& shape);
AttentionShape shape_of(const Driver& driver, const Attention& attention);
/// `rows` bounds the batch's.
void attend(Driver& driver, Attention attention, int rows);

}  // namespace lockstep::gpu
