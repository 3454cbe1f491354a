#include "cpu/stages/adapter_rows.h"

#include <algorithm>

namespace lockstep::cpu {

AdapterRows::AdapterRows(int max_rows) {
  entries_.reserve(max_rows);
  tiles_.reserve(max_rows);
}

void AdapterRows::clear() {
  entries_.clear();
  tiles_.clear();
}

void AdapterRows::add(int32_t row, int32_t adapter) {
  if (adapter != kNoAdapter) entries_.push_back({adapter, row});
}

void AdapterRows::cut_tiles(int tile_rows) {
  std::ranges::sort(entries_);
  for (auto first = entries_.begin(); first != entries_.end();) {
    const auto end = std::ranges::upper_bound(entries_, first->adapter, {}, &Entry::adapter);
    const int64_t count = ceil_div(end - first, tile_rows);
    for (int64_t i = 0; i < count; ++i) {
      const Range places = even_share(end - first, count, i).shifted(first - entries_.begin());
      tiles_.push_back({first->adapter, places});
    }
    first = end;
  }
}

}  // namespace lockstep::cpu
