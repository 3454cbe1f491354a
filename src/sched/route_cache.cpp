#include "sched/route_cache.h"

#include <algorithm>

namespace lockstep::sched {

void RouteCache::add(const StepPlan& plan, const RoutedExperts& routes) {
  if (routes.ids.empty()) return;
  layers_ = routes.layers;
  top_k_ = routes.top_k;
  const size_t block_size = kBlockTokens * token_size();
  ids_.resize(std::max(ids_.size(), plan.extents.full * block_size));
  for (const auto [destination, source] : plan.copies.full)
    std::copy_n(&ids_[source * block_size], block_size, &ids_[destination * block_size]);
  for (const Chunk& chunk : plan.chunks) {
    for (int32_t i = 0; i < chunk.rows; ++i) {
      std::copy_n(&routes.ids[(chunk.first_row + i) * token_size()], token_size(),
                  &ids_[place(plan, chunk, chunk.position + i)]);
    }
  }
}

// By the plan's block table, since the sequence's own may already be that of the next step.
RoutedExperts RouteCache::read(const StepPlan& plan, int32_t row, int begin, int end) const {
  const Chunk& chunk =
      *std::prev(std::ranges::upper_bound(plan.chunks, row, {}, &Chunk::first_row));
  RoutedExperts routes{layers_, top_k_};
  for (int position = begin; position < end; ++position) {
    const int16_t* first = &ids_[place(plan, chunk, position)];
    routes.ids.insert(routes.ids.end(), first, first + token_size());
  }
  return routes;
}

size_t RouteCache::place(const StepPlan& plan, const Chunk& chunk, int position) const {
  const size_t block = plan.block_table[chunk.table_offset + position / kBlockTokens];
  return (block * kBlockTokens + position % kBlockTokens) * token_size();
}

}  // namespace lockstep::sched
