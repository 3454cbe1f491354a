#include <algorithm>
#include <bit>

#include "kernels/arithmetic.h"
#include "kernels/hopper_product.h"
#include "kernels/hopper_ring.h"

namespace lockstep::gpu {
namespace {

constexpr int kMostStages = 8;
constexpr int kMostRows = 2 * kGroupRows;
constexpr int kWidths[] = {8, 16, 32, 48, 64, 96, 128, 256};

// Only the largest tile takes a whole multiprocessor. The others leave room for a second block,
// which may be the next product's, already fetching its weights.
constexpr int resident_blocks(int columns) { return columns == 256 ? 1 : 2; }

// A gated tile has the gate's lines and then as many of the other matrix.
constexpr int outputs_of(const Product& p, TileShape tile) {
  return p.epilogue == Epilogue::kGated ? tile.columns / 2 : tile.columns;
}

int column_tiles_of(const Product& p, TileShape tile) {
  int tiles = 0;
  for (const Factor& factor : std::span(p.factors, p.factor_count))
    tiles += ceil_div(factor.out.width, outputs_of(p, tile));
  return tiles;
}

struct TiledProduct {
  BoxMap x;
  BoxMap weights[Product::kMaxFactors];  // Of each factor, or of a gate and its other half.
  Product product;
  TileShape tile;
  int column_tiles = 0;
  int stages = 0;
  int panels = 0;  // In a stage, which has those of x and then those of the weights.

  constexpr int x_bytes() const { return panels * tile.rows * kLineBytes; }
  constexpr int weight_bytes() const { return panels * tile.columns * kLineBytes; }
  constexpr int stage_bytes() const { return x_bytes() + weight_bytes(); }
  constexpr int all_panels() const { return product.x.width / kPanelWidth; }
};

struct Place {
  int row = 0;
  int factor = 0;
  int column = 0;
};

// Blocks that run together take a patch of tiles, whose inputs the L2 cache holds.
template <typename Visit>
LOCKSTEP_DEVICE void for_each_tile(const TiledProduct& t, int rows, Visit visit) {
  constexpr int kPatchHeight = 16;
  const int row_tiles = (rows + t.tile.rows - 1) / t.tile.rows;
  const int outputs = outputs_of(t.product, t.tile);
  for (int i = block_index(); i < row_tiles * t.column_tiles; i += block_count()) {
    const int top = i / (kPatchHeight * t.column_tiles) * kPatchHeight;
    const int height = lesser(row_tiles - top, kPatchHeight);
    const int inside = i - top * t.column_tiles;
    Place place{(top + inside % height) * t.tile.rows, 0, inside / height * outputs};
    while (place.column >= t.product.factors[place.factor].out.width)
      place.column -= round_up(t.product.factors[place.factor++].out.width, outputs);
    visit(place);
  }
}

struct alignas(kPanelAlignment) ProductShared {
  Ring<kMostStages> ring;

  LOCKSTEP_DEVICE std::byte* stage(const TiledProduct& t, int slot) {
    return reinterpret_cast<std::byte*>(this + 1) + slot * t.stage_bytes();
  }
};

// Weights don't depend on the kernel before, so this warp fills the ring while that one still runs.
LOCKSTEP_DEVICE void load_weights(const TiledProduct& t, ProductShared& shared, int rows) {
  const int lane = lane_index();
  Turns turns(t.stages);
  for_each_tile(t, rows, [&](const Place& place) {
    for (int panel = 0; panel < t.all_panels(); panel += t.panels) {
      const int slot = turns.next_free(shared.ring);
      Barrier& filled = shared.ring.filled[slot];
      std::byte* to = shared.stage(t, slot) + t.x_bytes();
      if (lane == 0) arrive_expecting(filled, t.weight_bytes());
      if (t.product.epilogue != Epilogue::kGated) {
        if (lane == 0) copy_box(to, t.weights[place.factor], 0, place.column, panel, filled);
      } else if (lane == 0) {
        for (int i = 0; i < 2 * t.panels; ++i) {
          copy_box(to + i * t.tile.columns / 2 * kLineBytes, t.weights[i % 2], 0, place.column,
                   panel + i / 2, filled);
        }
      }
    }
  });
}

LOCKSTEP_DEVICE void load_inputs(const TiledProduct& t, ProductShared& shared, int rows) {
  prefetch_map(t.x);
  await_previous_kernel();
  admit_next_kernel();
  Turns turns(t.stages);
  for_each_tile(t, rows, [&](const Place& place) {
    for (int panel = 0; panel < t.all_panels(); panel += t.panels) {
      const int slot = turns.next_free(shared.ring);
      if (lane_index() != 0) continue;
      arrive_expecting(shared.ring.filled[slot], t.x_bytes());
      copy_box(shared.stage(t, slot), t.x, 0, place.row, panel, shared.ring.filled[slot]);
    }
  });
}

// Each group takes 64 rows of a tile. Where the tile has fewer, it multiplies whatever follows them
// in shared memory, and drops those sums. Two further warps load.
template <int kGroups, int kColumns>
struct HopperProductKernel
    : HopperKernel<kGroups * kGroupThreads + 2 * kLanes, resident_blocks(kColumns)> {
  using Sums = float[kColumns / 2];
  // A lone group waits for memory, and so frees each stage at once.
  static constexpr int kPendingStages = kGroups - 1;

  static LOCKSTEP_DEVICE void multiply_tile(const TiledProduct& t, ProductShared& shared,
                                            Turns& turns, int group, Sums& sums) {
    int last_slot = 0;
    pin(sums);
    for (int panel = 0; panel < t.all_panels(); panel += t.panels) {
      const int slot = turns.next_filled(shared.ring);
      Operand x(shared.stage(t, slot) + group * kGroupRows * kLineBytes);
      Operand weights(shared.stage(t, slot) + t.x_bytes());
      LOCKSTEP_NO_UNROLL
      for (int left = lesser(t.panels, t.all_panels() - panel); left > 0; --left) {
        begin_products();
        LOCKSTEP_UNROLL
        for (int at = 0; at < kLineBytes; at += 32) multiply_async(sums, x + at, weights + at);
        commit_products();
        x = x + t.tile.rows * kLineBytes;
        weights = weights + kColumns * kLineBytes;
      }
      wait_products<kPendingStages>();
      if (kPendingStages == 0 || panel > 0)
        shared.ring.free(kPendingStages == 0 ? slot : last_slot);
      last_slot = slot;
    }
    wait_products<0>();
    pin(sums);
    if (kPendingStages > 0) shared.ring.free(last_slot);
  }

  // A lane's sums of one row are pairs, eight columns apart.
  static LOCKSTEP_DEVICE void store_floats(const Factor& f, int row, int column,
                                           const float* sums) {
    float* out = f.out.row<float>(row) + column;
    LOCKSTEP_UNROLL
    for (int at = 0; at < kColumns; at += 8) {
      if (column + at >= f.out.width) continue;
      FloatPair pair{sums[at / 2], sums[at / 2 + 1]};
      if (f.bias != nullptr) {
        const auto bias = *reinterpret_cast<const FloatPair*>(f.bias + column + at);
        pair = {pair.first + bias.first, pair.second + bias.second};
      }
      *reinterpret_cast<FloatPair*>(out + at) = pair;
    }
  }

  static LOCKSTEP_DEVICE void store_gated(const Factor& f, int row, int column, const float* sums,
                                          const Activation& how) {
    Bf16* out = f.out.row<Bf16>(row) + column;
    LOCKSTEP_UNROLL
    for (int at = 0; at < kColumns / 16 * 8; at += 8) {
      const float* gates = sums + at / 2;
      const float* ups = gates + kColumns / 4;
      const uint32_t pair =
          pack_bf16(activate(how, gates[0], ups[0]), activate(how, gates[1], ups[1]));
      if (column + at < f.out.width) *reinterpret_cast<uint32_t*>(out + at) = pair;
    }
  }

  static LOCKSTEP_DEVICE void compute(const TiledProduct& t, ProductShared& shared, int rows,
                                      int warp) {
    Turns turns(t.stages);
    for_each_tile(t, rows, [&](const Place& place) {
      Sums sums = {};
      multiply_tile(t, shared, turns, warp / kGroupWarps, sums);
      const Factor factor = t.product.factors[place.factor];
      const int column = place.column + lane_index() % 4 * 2;
      LOCKSTEP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = 16 * warp + 8 * half + lane_index() / 4;
        if (row >= lesser(t.tile.rows, rows - place.row)) continue;
        if (t.product.epilogue != Epilogue::kGated) {
          store_floats(factor, place.row + row, column, sums + 2 * half);
        } else if (t.product.activation.kind == Activation::Kind::kSilu) {
          store_gated(factor, place.row + row, column, sums + 2 * half, {});  // With no branches.
        } else {
          store_gated(factor, place.row + row, column, sums + 2 * half, t.product.activation);
        }
      }
    });
  }

  static LOCKSTEP_DEVICE void run(const TiledProduct& t) {
    auto& shared = shared_memory<ProductShared>();
    const int rows = t.product.rows->count;
    shared.ring.init(2, kGroups * kGroupWarps);
    sync_block();
    const int warp = uniform(warp_index());
    if (warp < kGroups * kGroupWarps) return compute(t, shared, rows, warp);
    warp % 2 == 0 ? load_weights(t, shared, rows) : load_inputs(t, shared, rows);
  }
};

// Its layers are its panels, so that one box can bring several.
BoxMap map_matrix(const Driver& driver, const Bf16* matrix, int lines, int depth, int box_lines,
                  int box_panels) {
  return driver.map_boxes({.start = matrix,
                           .columns = kPanelWidth,
                           .lines = lines,
                           .layers = depth / kPanelWidth,
                           .line_bytes = sizeof(Bf16) * depth,
                           .layer_bytes = kLineBytes,
                           .box_lines = box_lines,
                           .box_layers = box_panels});
}

// A group reads 64 lines from the last panel of x on, which may end past the last stage.
int overhang(TileShape tile) {
  return greater(kGroupRows - tile.rows - tile.columns, 0) * kLineBytes;
}

TiledProduct plan(const Driver& driver, const Product& p, TileShape tile, int rows) {
  constexpr int kGoodStageBytes = 18 << 10;
  TiledProduct t{.product = p, .tile = tile, .column_tiles = column_tiles_of(p, tile)};
  const int panel_bytes = (tile.rows + tile.columns) * kLineBytes;
  t.panels = std::clamp(kGoodStageBytes / panel_bytes, 1, t.all_panels());
  // The system keeps 1 KiB of each block's share.
  const size_t share = (kHopperSharedBytes + 1024) / resident_blocks(tile.columns) - 1024;
  const auto room = static_cast<int>(share - sizeof(ProductShared)) - overhang(tile);
  t.stages = lesser(room / t.stage_bytes(), kMostStages);

  const int depth = p.x.width;
  t.x = map_matrix(driver, p.x.row<Bf16>(0), rows, depth, tile.rows, t.panels);
  const bool is_gated = p.epilogue == Epilogue::kGated;
  for (int i = 0; i < (is_gated ? 2 : p.factor_count); ++i) {
    const Factor& f = p.factors[is_gated ? 0 : i];
    t.weights[i] = map_matrix(driver, is_gated && i == 1 ? f.up : f.matrix, f.out.width, depth,
                              outputs_of(p, tile), is_gated ? 1 : t.panels);
  }
  return t;
}

bool suits(const Driver& driver, const Product& p) {
  const Factor& first = p.factors[0];
  const bool is_plainly_gated =
      p.epilogue == Epilogue::kGated && first.bias == nullptr && first.up_bias == nullptr;
  return driver.properties().is_hopper && p.table == nullptr && p.x.width > 0 &&
         p.x.width % kPanelWidth == 0 && (p.epilogue == Epilogue::kFloat || is_plainly_gated);
}

constexpr bool has_kernel(TileShape tile) {
  return tile.rows > kGroupRows ? tile.columns >= 32 : tile.columns <= 128;
}

}  // namespace

std::vector<TileShape> hopper_tiles(const Driver& driver, const Product& product, int rows) {
  std::vector<TileShape> tiles;
  if (!suits(driver, product)) return tiles;
  const int processors = driver.properties().multiprocessors;
  const int tallest = std::clamp<int>(std::bit_ceil<unsigned>(rows), 8, kMostRows);
  for (int height = greater(tallest / 4, 8); height <= tallest; height *= 2) {
    for (const int width : kWidths) {
      const TileShape tile{height, width};
      if (!has_kernel(tile) || outputs_of(product, tile) % 8 != 0) continue;
      const int64_t count = int64_t{ceil_div(rows, height)} * column_tiles_of(product, tile);
      const bool is_large = height == tallest && width >= lesser(2 * height, 128);
      if (3 * count >= processors && (count <= 2 * processors || is_large)) tiles.push_back(tile);
    }
  }
  return tiles;
}

void multiply_on_hopper(Driver& driver, const Product& product, TileShape tile, int rows) {
  const TiledProduct t = plan(driver, product, tile, rows);
  const int64_t blocks =
      lesser<int64_t>(int64_t{ceil_div(rows, tile.rows)} * t.column_tiles,
                      resident_blocks(tile.columns) * driver.properties().multiprocessors);
  const size_t bytes = sizeof(ProductShared) + t.stages * t.stage_bytes() + overhang(tile);
  const auto launch_if_it_fits = [&]<int kGroups, int kColumns>() {
    if constexpr (has_kernel({kGroups * kGroupRows, kColumns})) {
      if (tile.columns == kColumns && ceil_div(tile.rows, kGroupRows) == kGroups)
        launch<HopperProductKernel<kGroups, kColumns>>(driver, blocks, t, bytes);
    }
  };
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (launch_if_it_fits.template operator()<kIndex % 2 + 1, kWidths[kIndex / 2]>(), ...);
  }(std::make_index_sequence<2 * std::size(kWidths)>());
}

}  // namespace lockstep::gpu
