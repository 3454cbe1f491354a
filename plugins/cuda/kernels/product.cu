#include "kernels/coded_row.h"
#include "kernels/product.h"

namespace lockstep::gpu {
namespace {

// A gated tile takes eight columns of each of its two matrices in turn, so it has half as many
// outputs, and one lane ends up with both halves of each.
constexpr int outputs_of_tile(const Product& p, int tile_columns) {
  return p.epilogue == Epilogue::kGated ? tile_columns / 2 : tile_columns;
}

int64_t count_column_tiles(const Product& p, int tile_columns) {
  const int outputs = outputs_of_tile(p, tile_columns);
  if (p.table != nullptr)
    return int64_t{ceil_div(p.table_width, outputs)} * (p.jobs != nullptr ? 1 : p.factor_count);
  int64_t tiles = 0;
  for (int i = 0; i < p.factor_count; ++i) tiles += ceil_div(p.factors[i].out.width, outputs);
  return tiles;
}

// What one block computes. It has no rows if there is nothing to do.
struct Part {
  const Factor* factor = nullptr;
  int column = 0;
  RowRange entries;
  const int32_t* rows = nullptr;  // Null if each entry is its own row.

  LOCKSTEP_DEVICE int row(int i) const {
    return rows != nullptr ? rows[entries.first + i] : entries.first + i;
  }
};

LOCKSTEP_DEVICE Part find_columns(const Product& p, int tile_columns) {
  const int outputs = outputs_of_tile(p, tile_columns);
  int tile = block_index() / p.row_tiles;
  if (p.table != nullptr) {
    const int each = ceil_div(p.table_width, outputs);
    return {p.table + tile / each, tile % each * outputs};
  }
  const Factor* factor = p.factors;
  while (tile >= ceil_div(factor->out.width, outputs))
    tile -= ceil_div(factor++->out.width, outputs);
  return {factor, tile * outputs};
}

LOCKSTEP_DEVICE Part find_part(const Product& p, int tile_rows, int tile_columns) {
  Part part = find_columns(p, tile_columns);
  const int tile = block_index() % p.row_tiles;
  if (p.jobs == nullptr) {
    part.entries = {tile * tile_rows, lesser(p.rows->count - tile * tile_rows, tile_rows)};
  } else if (tile < static_cast<int>(p.jobs->count)) {
    const RowJob job = p.jobs->jobs[tile];
    part = {p.table + job.factor, part.column, job.entries, p.jobs->rows};
  }
  if (part.column >= part.factor->out.width) part.entries.count = 0;
  return part;
}

LOCKSTEP_DEVICE int column_of_line(const Product& p, const Part& part, int line) {
  return part.column + (p.epilogue == Epilogue::kGated ? line / 16 * 8 + line % 8 : line);
}

LOCKSTEP_DEVICE bool is_line_of_up(const Product& p, int line) {
  return p.epilogue == Epilogue::kGated && line % 16 >= 8;
}

// Null past the last output.
LOCKSTEP_DEVICE const Bf16* weights_of_line(const Product& p, const Part& part, int line) {
  const Factor& factor = *part.factor;
  const int column = column_of_line(p, part, line);
  if (column >= factor.out.width) return nullptr;
  return (is_line_of_up(p, line) ? factor.up : factor.matrix) +
         int64_t{column} * padded(factor.depth);
}

LOCKSTEP_DEVICE CodedRow codes_of_line(const Product& p, const Part& part, int line) {
  const Factor& factor = *part.factor;
  const bool is_up = is_line_of_up(p, line);
  const CodedMatrix matrix{
      reinterpret_cast<uint8_t*>(const_cast<Bf16*>(is_up ? factor.up : factor.matrix)), p.coding,
      factor.out.width, factor.depth, is_up ? factor.up_lead_rows : factor.lead_rows};
  return {matrix, column_of_line(p, part, line)};
}

LOCKSTEP_DEVICE float with_bias(float sum, const float* bias, int column) {
  return bias != nullptr ? sum + bias[column] : sum;
}

// `low` and `high` are the sums of `line` and of the line eight further on.
LOCKSTEP_DEVICE void store_sums(const Product& p, const Factor& f, int row, int first_column,
                                int line, float low, float high) {
  const Epilogue epilogue = p.epilogue;
  if (epilogue == Epilogue::kGated) {
    const int column = first_column + line / 16 * 8 + line % 8;
    if (column >= f.out.width) return;
    f.out.row<Bf16>(row)[column] = to_bf16(
        activate(p.activation, with_bias(low, f.bias, column), with_bias(high, f.up_bias, column)));
    return;
  }
  LOCKSTEP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int column = first_column + line + 8 * half;
    if (column >= f.out.width) return;
    const float sum = with_bias(half == 0 ? low : high, f.bias, column);
    if (epilogue == Epilogue::kBfloat16) {
      f.out.row<Bf16>(row)[column] = to_bf16(sum);
    } else {
      float& out = f.out.row<float>(row)[column];
      out = epilogue == Epilogue::kFloat ? sum : fmaf(f.scale, sum, out);
    }
  }
}

// The weights are the tensor cores' tall operand, so that eight rows of x waste nothing. The warps
// stand in a grid, and any beyond it only help with the loads.
template <int kTile, int kWarpsDown, int kWarpsAcross, int kDepth, int kStages, bool kIsCoded>
struct ProductKernel : Kernel<kLanes * greater(kWarpsDown* kWarpsAcross, 4)> {
  using ProductKernel::Kernel::kThreads;
  static constexpr int kRows = kTiles[kTile].rows;
  static constexpr int kColumns = kTiles[kTile].columns;
  static constexpr int kRowSteps = kRows / kWarpsDown / 8;
  static constexpr int kColumnSteps = kColumns / kWarpsAcross / 16;
  static constexpr int kVectors = kDepth / 8;
  static constexpr int kLinesAtOnce = kThreads / kVectors;
  static constexpr int kRuns = kDepth / CodedRow::kRun;
  static_assert(kColumns * kRuns <= kThreads);

  using Sums = float[kColumnSteps][kRowSteps][4];

  struct Stage {
    Line<kDepth> x[kRows];
    Line<kDepth> weights[kColumns];
  };
  using Shared = Stage[kStages];
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  // The lines of which this thread loads one vector in each slice of the depth.
  struct Loader {
    const Bf16* x[kRows / kLinesAtOnce];
    const Bf16* weights[kColumns / kLinesAtOnce];
    const Bf16* any;  // A copy of no bytes wants an address too.
    int depth;
    CodedRow codes;  // In place of `weights`. The first threads each take one run of a line.

    LOCKSTEP_DEVICE Loader(const Product& p, const Part& part)
        : any(part.factor->matrix), depth(part.factor->depth) {
      if constexpr (kIsCoded) codes = codes_of_line(p, part, thread_index() / kRuns);
      const int first = thread_index() / kVectors;
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRows / kLinesAtOnce; ++i) {
        const int line = first + i * kLinesAtOnce;
        x[i] = line < part.entries.count
                   ? p.x.row<Bf16>(part.row(line) / p.entries_per_input) + part.factor->first_input
                   : nullptr;
      }
      LOCKSTEP_UNROLL
      for (int i = 0; i < (kIsCoded ? 0 : kColumns / kLinesAtOnce); ++i)
        weights[i] = weights_of_line(p, part, first + i * kLinesAtOnce);
    }

    template <int kCount>
    LOCKSTEP_DEVICE void fetch(Line<kDepth>* lines, const Bf16* const (&rows)[kCount],
                               int k) const {
      const int vector = thread_index() % kVectors;
      LOCKSTEP_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const bool is_inside = rows[i] != nullptr;
        fetch_vector(&lines[thread_index() / kVectors + i * kLinesAtOnce][vector],
                     is_inside ? rows[i] : any, k + 8 * vector, is_inside ? depth : 0);
      }
    }

    static LOCKSTEP_DEVICE bool has_run() { return thread_index() < kColumns * kRuns; }
    static LOCKSTEP_DEVICE int run_start() { return thread_index() % kRuns * CodedRow::kRun; }
    static LOCKSTEP_DEVICE Vector<Bf16>* own_run(Stage& stage) {
      return &stage.weights[thread_index() / kRuns][run_start() / 8];
    }

    // Waits for this thread's part of a slice. A thread decodes only what it has fetched itself, so
    // that takes no further barrier.
    LOCKSTEP_DEVICE void finish(Shared& shared, int slice) const {
      float scale = 0;
      if constexpr (kIsCoded) scale = has_run() ? codes.scale(slice * kDepth + run_start()) : 0;
      wait_copies<kStages - 2>();
      if constexpr (kIsCoded) {
        if (has_run()) codes.decode(own_run(shared[slice % kStages]), scale);
      }
    }

    LOCKSTEP_DEVICE void start(Shared& shared, int slice) const {
      if (slice * kDepth < depth) {
        if constexpr (!kIsCoded) {
          fetch(shared[slice % kStages].weights, weights, slice * kDepth);
        } else if (has_run()) {
          codes.fetch(own_run(shared[slice % kStages]), slice * kDepth + run_start());
        }
        fetch(shared[slice % kStages].x, x, slice * kDepth);
      }
      commit_copies();
    }
  };

  // Weights don't depend on the kernel before, so the first of them can be on their way already.
  static LOCKSTEP_DEVICE void warm_up(const Product& p) {
    if (kIsCoded || p.table != nullptr || block_index() % p.row_tiles != 0) return;
    constexpr int kPerCacheLine = 64;
    constexpr int kCacheLines = kDepth * kStages / kPerCacheLine;
    const Part part = find_columns(p, kColumns);
    for (int i = thread_index(); i < kColumns * kCacheLines; i += kThreads) {
      const Bf16* weights = weights_of_line(p, part, i / kCacheLines);
      const int k = i % kCacheLines * kPerCacheLine;
      if (weights != nullptr && k < part.factor->depth) prefetch(weights + k);
    }
  }

  // Two steps of every chain.
  static LOCKSTEP_DEVICE void advance(Sums& sums, const Line<kDepth>* x,
                                      const Line<kDepth>* weights, int vector) {
    const int lane = lane_index();
    uint32_t inputs[kRowSteps][4];
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRowSteps; ++i)
      load_matrices(inputs[i], &x[8 * i + lane % 8][vector + lane / 8]);
    LOCKSTEP_UNROLL
    for (int step = 0; step < 2; ++step) {
      LOCKSTEP_UNROLL
      for (int j = 0; j < kColumnSteps; ++j) {
        uint32_t a[4];
        load_matrices(a, &weights[16 * j + lane % 16][vector + 2 * step + lane / 16]);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kRowSteps; ++i)
          mma(sums[j][i], a, inputs[i][2 * step], inputs[i][2 * step + 1]);
      }
    }
  }

  static LOCKSTEP_DEVICE void store(const Product& p, const Part& part, const Sums& sums,
                                    int first_row, int first_line) {
    const Factor factor = *part.factor;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 2 * kRowSteps; ++i) {
      const int entry = first_row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      if (entry >= part.entries.count) continue;
      const int row = part.row(entry);
      LOCKSTEP_UNROLL
      for (int j = 0; j < kColumnSteps; ++j) {
        store_sums(p, factor, row, part.column, first_line + 16 * j + lane_index() / 4,
                   sums[j][i / 2][i % 2], sums[j][i / 2][2 + i % 2]);
      }
    }
  }

  static LOCKSTEP_DEVICE void run(const Product& p) {
    const Part part = find_part(p, kRows, kColumns);
    if (part.entries.count <= 0) return;
    Shared& shared = shared_memory<Shared>();
    const Loader loader(p, part);
    // Blocks start at different warps, so that those of one multiprocessor use all its cores.
    const int warp = (warp_index() + block_index()) % (kThreads / kLanes);
    const int row = warp / kWarpsAcross * 8 * kRowSteps;
    const int line = warp % kWarpsAcross * 16 * kColumnSteps;
    const bool has_sums =
        row < part.entries.count && column_of_line(p, part, line) < part.factor->out.width;

    Sums sums = {};
    for (int slice = 0; slice < kStages - 1; ++slice) loader.start(shared, slice);
    for (int slice = 0; slice * kDepth < loader.depth; ++slice) {
      loader.finish(shared, slice);
      sync_block();
      loader.start(shared, slice + kStages - 1);
      if (!has_sums) continue;
      const Stage& stage = shared[slice % kStages];
      const int depth = loader.depth - slice * kDepth;
      if (depth < kDepth) {
        for (int k = 0; k < depth; k += 32)
          advance(sums, stage.x + row, stage.weights + line, k / 8);
        continue;
      }
      // With no branch between them, the loads can run ahead of the chain.
      LOCKSTEP_UNROLL
      for (int k = 0; k < kDepth; k += 32)
        advance(sums, stage.x + row, stage.weights + line, k / 8);
    }
    if (has_sums) store(p, part, sums, row, line);
  }
};

template <typename K>
void launch_product(Driver& driver, const Product& p) {
  launch<K>(driver, p.row_tiles * count_column_tiles(p, K::kColumns), p,
            sizeof(typename K::Shared));
}

template <bool kIsCoded>
void launch_tile(Driver& driver, const Product& p, int tile) {
  switch (tile) {
    case 0: return launch_product<ProductKernel<0, 1, 1, 256, 4, kIsCoded>>(driver, p);
    case 1: return launch_product<ProductKernel<1, 4, 1, 128, 5, kIsCoded>>(driver, p);
    case 2: return launch_product<ProductKernel<2, 2, 2, 64, 5, kIsCoded>>(driver, p);
    case 3: return launch_product<ProductKernel<3, 2, 2, 64, 4, kIsCoded>>(driver, p);
    default: return launch_product<ProductKernel<4, 2, 4, 32, 4, kIsCoded>>(driver, p);
  }
}

}  // namespace

// The largest that is over half full and still gives every multiprocessor a block.
int guess_tile(const Driver& driver, const Product& product, int rows) {
  if (rows <= 2 * kTiles[0].rows) return 0;
  int tile = kTileCount - 1;
  for (; tile > 1; --tile) {
    const auto [tile_rows, columns] = kTiles[tile];
    const int64_t blocks = ceil_div(rows, tile_rows) * count_column_tiles(product, columns);
    const bool fills = product.jobs != nullptr || blocks >= driver.properties().multiprocessors;
    if (2 * rows > tile_rows && fills) break;
  }
  return tile;
}

void multiply(Driver& driver, Product product, int tile, int row_tiles) {
  product.row_tiles = row_tiles;
  if (product.coding == Coding::kNone) return launch_tile<false>(driver, product, tile);
  launch_tile<true>(driver, product, tile);
}

}  // namespace lockstep::gpu
