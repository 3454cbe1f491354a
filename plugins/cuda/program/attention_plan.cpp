#include "program/attention_plan.h"

#include <algorithm>

namespace lockstep::gpu {
namespace {

constexpr int kSpanBlocks = kSpanKeys / kBlockTokens;

int end_of(const Chunk& chunk) { return chunk.position + chunk.rows; }

class Planner {
 public:
  Planner(const AttentionGeometry& geometry, const Batch& batch, AttentionPlan& plan)
      : geometry_(geometry), batch_(batch), plan_(plan) {}

  void plan_all_to_all() {
    const auto rows = static_cast<int>(batch_.rows());
    add_members({.rows = rows}, 0, rows);
    add_bundles({.end_key = rows});
  }

  void plan_causal() {
    int64_t bundles = 0;
    for (const Chunk& chunk : batch_.chunks) bundles += bundles_of(chunk.rows);
    const bool fills_card = bundles * geometry_.kv_heads >= geometry_.blocks;
    std::vector<Chunk> split;
    for (const Chunk& chunk : batch_.chunks) {
      const bool is_long = end_of(chunk) - first_seen(end_of(chunk) - 1) > kSpanKeys;
      if (is_long && (bundles_of(chunk.rows) == 1 || !fills_card) && take_partials(chunk)) {
        split.push_back(chunk);
      } else {
        add_members(chunk, 0, end_of(chunk));
        add_bundles({.table_offset = table_of(chunk), .end_key = end_of(chunk)});
      }
    }
    // The longest go first, so that none starts last.
    std::ranges::stable_sort(plan_.items, std::greater(), [](const AttentionItem& item) {
      return item.end_key - item.first_key;
    });
    for (int span = 0; !split.empty(); ++span) {
      span = greater(span, first_span(std::ranges::min(split, {}, &Chunk::position).position));
      const int key = span * kSpanKeys;
      plan_span(split, key);
      std::erase_if(split, [&](const Chunk& chunk) { return end_of(chunk) <= key + kSpanKeys; });
    }
  }

 private:
  int first_seen(int position) const { return first_key(position, geometry_.window); }
  int first_span(int position) const { return first_seen(position) / kSpanKeys; }
  int table_of(const Chunk& chunk) const { return chunk.table_for(geometry_.window); }

  int bundles_of(int rows) const {
    return ceil_div(rows * geometry_.queries_per_row, geometry_.bundle_queries);
  }

  bool take_partials(const Chunk& chunk) {
    const int first = first_span(chunk.position);
    const int spans = ceil_div(end_of(chunk), kSpanKeys) - first;
    if (partials_ + int64_t{spans} * chunk.rows > geometry_.partials) return false;
    for (int i = 0; i < chunk.rows; ++i, partials_ += spans) {
      plan_.first_partials[chunk.first_row + i] = partials_ - first;
      plan_.split_rows.push_back(chunk.first_row + i);
    }
    return true;
  }

  bool share_span(const Chunk& a, const Chunk& b, int key) const {
    if (lesser(end_of(a), end_of(b)) < key + kSpanKeys) return false;
    if (first_seen(greater(a.position, b.position)) >= key + kSpanKeys) return false;
    const auto blocks = [&](const Chunk& chunk) {
      return batch_.block_table.subspan(table_of(chunk) + key / kBlockTokens, kSpanBlocks);
    };
    return std::ranges::equal(blocks(a), blocks(b));
  }

  void plan_span(std::span<const Chunk> chunks, int key) {
    for (size_t i = 0; i < chunks.size(); ++i) {
      add_members(chunks[i], key, key + kSpanKeys);
      if (i + 1 < chunks.size() && share_span(chunks[i], chunks[i + 1], key)) continue;
      add_bundles({.table_offset = table_of(chunks[i]),
                   .first_key = key,
                   .end_key = lesser(end_of(chunks[i]), key + kSpanKeys),
                   .is_split = true});
    }
  }

  // The chunk's rows that see any of those keys.
  void add_members(const Chunk& chunk, int first, int end) {
    for (int i = greater(first - chunk.position, 0);
         i < chunk.rows && first_seen(chunk.position + i) < end; ++i) {
      plan_.members.push_back(chunk.first_row + i);
      positions_.push_back(chunk.position + i);
    }
  }

  // For the members since the last call. A bundle has only the blocks that any of its rows sees.
  void add_bundles(const AttentionItem& all) {
    const int each = geometry_.queries_per_row;
    const int queries = static_cast<int>(positions_.size()) * each;
    for (int first = 0; first < queries; first += geometry_.bundle_queries) {
      AttentionItem& item = plan_.items.emplace_back(all);
      item.first_member = static_cast<int32_t>(plan_.members.size() - positions_.size());
      item.queries = {first, lesser(queries - first, geometry_.bundle_queries)};
      if (!geometry_.is_causal) continue;
      const auto [earliest, latest] =
          std::minmax_element(positions_.begin() + first / each,
                              positions_.begin() + ceil_div(first + item.queries.count, each));
      item.first_key = greater(all.first_key, first_seen(*earliest) / kBlockTokens * kBlockTokens);
      item.end_key = lesser(all.end_key, *latest + 1);
    }
    positions_.clear();
  }

  const AttentionGeometry& geometry_;
  const Batch& batch_;
  AttentionPlan& plan_;
  std::vector<int> positions_;  // Of each member that has no bundle yet.
  int partials_ = 0;
};

}  // namespace

AttentionPlan::AttentionPlan(const AttentionGeometry& geometry, const Batch& batch)
    : first_partials(batch.rows()) {
  Planner planner(geometry, batch, *this);
  geometry.is_causal ? planner.plan_causal() : planner.plan_all_to_all();
}

}  // namespace lockstep::gpu
