#pragma once

#include <span>
#include <vector>

#include "base/range.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::cpu {

/// The rows of a launch that run with adapters, sorted by adapter, so that those of one adapter
/// share each load of its weights wherever they stand in the batch.
class AdapterRows {
 public:
  /// A few rows with one adapter.
  struct Tile {
    int32_t adapter = kNoAdapter;
    Range places;  ///< In the sorted order.
  };

  explicit AdapterRows(int max_rows);

  void clear();
  void add(int32_t row, int32_t adapter);
  /// Call it after the last add().
  void cut_tiles(int tile_rows);

  std::span<const Tile> tiles() const { return tiles_; }
  int32_t row_at(int64_t place) const { return entries_[place].row; }

 private:
  struct Entry {
    int32_t adapter;
    int32_t row;

    auto operator<=>(const Entry&) const = default;
  };

  std::vector<Entry> entries_;
  std::vector<Tile> tiles_;
};

}  // namespace lockstep::cpu
