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
    add_members({.rows = rows}, 0);
    add_bundles({.end_key = rows});
  }

  void plan_causal() {
    int64_t bundles = 0;
    for (const Chunk& chunk : batch_.chunks) bundles += bundles_of(chunk.rows);
    const bool fills_card = bundles * geometry_.kv_heads >= geometry_.blocks;
    std::vector<Chunk> split;
    for (const Chunk& chunk : batch_.chunks) {
      const bool gains = end_of(chunk) > kSpanKeys && (bundles_of(chunk.rows) == 1 || !fills_card);
      if (gains && take_partials(chunk)) {
        split.push_back(chunk);
      } else {
        add_members(chunk, 0);
        add_bundles({.table_offset = chunk.table_offset, .end_key = end_of(chunk)});
      }
    }
    // The longest go first, so that none starts last.
    std::ranges::stable_sort(plan_.items, std::greater(), &AttentionItem::end_key);
    for (int key = 0; !split.empty(); key += kSpanKeys) {
      plan_span(split, key);
      std::erase_if(split, [&](const Chunk& chunk) { return end_of(chunk) <= key + kSpanKeys; });
    }
  }

 private:
  int bundles_of(int rows) const {
    return ceil_div(rows * geometry_.queries_per_row, geometry_.bundle_queries);
  }

  bool take_partials(const Chunk& chunk) {
    const int spans = ceil_div(end_of(chunk), kSpanKeys);
    if (partials_ + int64_t{spans} * chunk.rows > geometry_.partials) return false;
    for (int i = 0; i < chunk.rows; ++i, partials_ += spans) {
      plan_.first_partials[chunk.first_row + i] = partials_;
      plan_.split_rows.push_back(chunk.first_row + i);
    }
    return true;
  }

  bool share_span(const Chunk& a, const Chunk& b, int key) const {
    if (lesser(end_of(a), end_of(b)) < key + kSpanKeys) return false;
    const auto blocks = [&](const Chunk& chunk) {
      return batch_.block_table.subspan(chunk.table_offset + key / kBlockTokens, kSpanBlocks);
    };
    return std::ranges::equal(blocks(a), blocks(b));
  }

  void plan_span(std::span<const Chunk> chunks, int key) {
    for (size_t i = 0; i < chunks.size(); ++i) {
      add_members(chunks[i], key);
      if (i + 1 < chunks.size() && share_span(chunks[i], chunks[i + 1], key)) continue;
      add_bundles({.table_offset = chunks[i].table_offset,
                   .first_key = key,
                   .end_key = lesser(end_of(chunks[i]), key + kSpanKeys),
                   .is_split = true});
    }
  }

  // The chunk's rows that see that key.
  void add_members(const Chunk& chunk, int key) {
    for (int i = greater(key - chunk.position, 0); i < chunk.rows; ++i) {
      plan_.members.push_back(chunk.first_row + i);
      ends_.push_back(chunk.position + i + 1);
    }
  }

  // For the members since the last call. A bundle stops at the last key that any of its rows sees.
  void add_bundles(AttentionItem item) {
    const int each = geometry_.queries_per_row;
    const int queries = static_cast<int>(ends_.size()) * each;
    const int end_key = item.end_key;
    item.first_member = static_cast<int32_t>(plan_.members.size() - ends_.size());
    for (int first = 0; first < queries; first += geometry_.bundle_queries) {
      item.queries = {first, lesser(queries - first, geometry_.bundle_queries)};
      const int seen = *std::max_element(
          ends_.begin() + first / each, ends_.begin() + ceil_div(first + item.queries.count, each));
      item.end_key = geometry_.is_causal ? lesser(end_key, seen) : end_key;
      plan_.items.push_back(item);
    }
    ends_.clear();
  }

  const AttentionGeometry& geometry_;
  const Batch& batch_;
  AttentionPlan& plan_;
  std::vector<int> ends_;  // One past the position of each member that has no bundle yet.
  int partials_ = 0;
};

}  // namespace

AttentionPlan::AttentionPlan(const AttentionGeometry& geometry, const Batch& batch)
    : first_partials(batch.rows()) {
  Planner planner(geometry, batch, *this);
  geometry.is_causal ? planner.plan_causal() : planner.plan_all_to_all();
}

}  // namespace lockstep::gpu
