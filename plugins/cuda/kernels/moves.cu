#include "kernels/arithmetic.h"
#include "kernels/moves.h"

namespace lockstep::gpu {
namespace {

// A block takes a piece of a row.
struct PieceKernel : Kernel<128> {
  static constexpr int kPiece = 8 * kThreads;

  static int64_t blocks(int rows, int width) { return int64_t{rows} * ceil_div(width, kPiece); }
  static LOCKSTEP_DEVICE int row_index(int width) {
    return block_index() / ceil_div(width, kPiece);
  }

  // All loads come before the stores, so that they are under way together.
  template <typename T, typename Load>
  static LOCKSTEP_DEVICE void fill(T* row, int width, Load load) {
    const int first = block_index() % ceil_div(width, kPiece) * kPiece + thread_index();
    T values[kPiece / kThreads] = {};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPiece / kThreads; ++i)
      if (first + i * kThreads < width) values[i] = load(first + i * kThreads);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPiece / kThreads; ++i)
      if (first + i * kThreads < width) row[first + i * kThreads] = values[i];
  }
};

struct EmbeddingKernel : PieceKernel {
  static LOCKSTEP_DEVICE void run(const Embedding& e) {
    const int row = row_index(e.out.width);
    if (row >= e.batch->inputs.all.count) return;
    const int64_t token = resolve_token(e.batch->tokens[row], e.slots) - e.first_token;
    fill(e.out.row<float>(row), e.out.width, [&](int column) {
      if (token < 0 || token >= e.tokens) return -0.0F;
      return e.is_float ? e.table.row<float>(token)[column]
                        : widen(e.table.row<Bf16>(token)[column]);
    });
  }
};

template <typename T>
struct RowMoveKernel : PieceKernel {
  using Kind = RowMove::Kind;

  static LOCKSTEP_DEVICE int spread_row(const RowMove& m, int row) {
    int rank = m.ranks - 1;
    while (own_share(m.rows->count, m.ranks, rank).first > row) --rank;
    return rank * m.rank_rows + row - own_share(m.rows->count, m.ranks, rank).first;
  }

  static LOCKSTEP_DEVICE const T* source(const RowMove& m, int row) {
    const int32_t* sources = m.batch->source_rows;
    switch (m.kind) {
      case Kind::kSelect: return m.from.row<T>(m.batch->output_rows[row]);
      case Kind::kGather: return m.from.row<T>(sources[row]);
      case Kind::kReplace:
        if (sources == nullptr || sources[row] == kNoRow) return m.otherwise.row<T>(row);
        return m.from.row<T>(sources[row]);
      case Kind::kCollect: return m.from.row<T>(spread_row(m, row));
      default: return m.from.row<T>(row);
    }
  }

  static LOCKSTEP_DEVICE void run(const RowMove& m) {
    const int row = row_index(m.from.width);
    if (row >= m.rows->count) return;
    const T* from = source(m, row);
    fill(m.to.row<T>(m.kind == Kind::kSpread ? spread_row(m, row) : row), m.from.width,
         [from](int column) { return from[column]; });
  }
};

struct ColumnCopyKernel : PieceKernel {
  static LOCKSTEP_DEVICE void run(const ColumnCopy& c) {
    const int row = row_index(c.to.width);
    if (row >= c.rows->count) return;
    fill(c.to.row<float>(row), c.to.width, [&](int column) { return *c.from.at(row, column); });
  }
};

template <typename T>
struct ShareJoinKernel : PieceKernel {
  static LOCKSTEP_DEVICE void run(const ShareJoin& j) {
    const int row = row_index(j.to.width);
    if (j.rows != nullptr && row >= j.rows->count) return;
    const auto* from = reinterpret_cast<const T*>(j.from);
    fill(j.to.row<T>(row), j.to.width, [&](int column) {
      const Share* share = j.shares;
      while (column >= share->first_column + share->width) ++share;
      T x = from[share->offset(j.share_rows, row) + column - share->first_column];
      for (int i = 1; j.adds && i < j.share_count; ++i)
        x += from[j.shares[i].offset(j.share_rows, row) + column];
      return x;
    });
  }
};

}  // namespace

void embed(Driver& driver, const Embedding& embedding, int rows) {
  launch<EmbeddingKernel>(driver, PieceKernel::blocks(rows, embedding.out.width), embedding);
}

void move_rows(Driver& driver, const RowMove& move, int rows) {
  const int64_t blocks = PieceKernel::blocks(rows, move.from.width);
  if (move.element_bytes == sizeof(Bf16)) return launch<RowMoveKernel<Bf16>>(driver, blocks, move);
  launch<RowMoveKernel<float>>(driver, blocks, move);
}

void copy_columns(Driver& driver, const ColumnCopy& copy, int rows) {
  launch<ColumnCopyKernel>(driver, PieceKernel::blocks(rows, copy.to.width), copy);
}

void join_shares(Driver& driver, const ShareJoin& join) {
  const int64_t blocks = PieceKernel::blocks(join.share_rows, join.to.width);
  if (join.element_bytes == sizeof(Bf16))
    return launch<ShareJoinKernel<Bf16>>(driver, blocks, join);
  launch<ShareJoinKernel<float>>(driver, blocks, join);
}

}  // namespace lockstep::gpu
