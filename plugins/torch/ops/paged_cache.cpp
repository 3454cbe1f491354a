// Without a kernel of its own, attention copies the blocks that it needs into dense tensors.
// Sequences of like size are padded and go through one product, so a step's launches don't grow
// with its batch.

#include "ops/paged_cache.h"

#include <algorithm>

#include "arithmetic.h"
#include "ops/ops.h"
#include "views.h"

namespace lockstep::aten {
namespace {

int64_t planes_in(const KvShape& shape) { return shape.heads * (shape.latent_dim > 0 ? 1 : 2); }

int64_t plane_bytes(const KvShape& shape) {
  return int64_t{kBlockTokens} * shape.head_dim * size_of(shape.dtype);
}

int64_t first_block_of(const Chunk& chunk, int window) {
  return first_key(chunk.position, window) / kBlockTokens;
}

// How many any of its rows sees.
int64_t blocks_of(const Chunk& chunk, int window) {
  return ceil_div(chunk.position + chunk.rows, kBlockTokens) - first_block_of(chunk, window);
}

// The memory that attention takes, which stands for its time too.
struct AttentionCost {
  int64_t per_block = 0;
  int64_t per_block_and_row = 0;
  int window = 0;

  int64_t blocks(const Chunk& chunk) const { return blocks_of(chunk, window); }

  int64_t of(int64_t block_count, int64_t rows) const {
    return block_count * (per_block + rows * per_block_and_row);
  }
};

// Each row of a piece is scored against all the piece's keys, so under a window pieces are short.
std::vector<Chunk> cut_to_fit(std::span<const Chunk> chunks, const AttentionCost& cost) {
  std::vector<Chunk> pieces;
  for (Chunk rest : chunks) {
    while (rest.rows > 0) {
      Chunk& piece = pieces.emplace_back(rest);
      if (cost.window > 0) piece.rows = std::min(piece.rows, std::max(cost.window, kBlockTokens));
      const int64_t per_row = cost.blocks(piece) * cost.per_block_and_row;
      piece.rows = std::clamp<int64_t>(PagedCache::kWorkspaceBytes / per_row, 1, piece.rows);
      rest.first_row += piece.rows;
      rest.position += piece.rows;
      rest.rows -= piece.rows;
    }
  }
  return pieces;
}

// Padding may double a group's cost, and add what a few more launches would.
std::vector<std::vector<Chunk>> group_by_size(std::vector<Chunk> chunks,
                                              const AttentionCost& cost) {
  constexpr int64_t kLaunchCost = 4 << 20;
  std::ranges::stable_sort(chunks, std::greater(),
                           [&](const Chunk& c) { return std::pair(c.rows, cost.blocks(c)); });
  std::vector<std::vector<Chunk>> groups;
  int64_t longest = 0;
  int64_t unpadded = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t own = cost.of(cost.blocks(chunk), chunk.rows);
    longest = std::max(longest, cost.blocks(chunk));
    unpadded += own;
    const int64_t limit = std::min(2 * unpadded + kLaunchCost, PagedCache::kWorkspaceBytes);
    if (groups.empty() ||
        (std::ssize(groups.back()) + 1) * cost.of(longest, groups.back().front().rows) > limit) {
      groups.emplace_back();
      longest = cost.blocks(chunk);
      unpadded = own;
    }
    groups.back().push_back(chunk);
  }
  for (std::vector<Chunk>& group : groups) std::ranges::sort(group, {}, &Chunk::first_row);
  return groups;
}

// Undefined if it would pick all of `count` rows in order, as in most steps of decoding.
at::Tensor upload_selection(const Launch& launch, const std::vector<int64_t>& rows, int64_t count) {
  bool is_all = std::ssize(rows) == count;
  for (int64_t i = 0; is_all && i < count; ++i) is_all = rows[i] == i;
  return is_all ? at::Tensor() : launch.accelerator.upload(rows);
}

at::Tensor select_rows(const at::Tensor& by_head, const at::Tensor& selection) {
  return selection.defined() ? by_head.index_select(1, selection) : by_head;
}

// Takes [heads, sequences, rows, queries of a head, keys].
at::Tensor weigh(const at::Tensor& scores, const at::Tensor& mask,
                 const PagedCache::Scoring& scoring) {
  const at::Tensor masked = scoring.soft_cap > 0
                                ? soft_cap(scores.mul_(scoring.scale), scoring.soft_cap).add_(mask)
                                : at::add(mask, scores, scoring.scale);
  if (!scoring.sinks.defined()) return masked.softmax(-1);
  const at::Tensor sinks = scoring.sinks.unsqueeze(1).expand_as(masked.narrow(-1, 0, 1));
  return at::cat({masked, sinks}, -1).softmax(-1).slice(-1, 0, -1);
}

}  // namespace

struct PagedCache::Writes {
  at::Tensor new_planes;  // Undefined if no block begins.
  at::Tensor slots;       // For each row and plane.
};

struct PagedCache::Sequences {
  int64_t count = 0;
  int64_t rows = 0;   // Of each, padded.
  at::Tensor planes;  // For each plane, sequence and block.
  at::Tensor queries;
  at::Tensor mask;  // [count, rows, 1, keys]: 0 or -inf.
};

struct PagedCache::Reads {
  std::vector<Sequences> groups;
  at::Tensor results;  // Where each row lies among the groups' padded ones.
};

size_t PagedCache::block_bytes(const KvShape& shape) {
  return planes_in(shape) * plane_bytes(shape);
}

PagedCache::PagedCache(Launch& launch, const KvCache& cache)
    : step_(launch),
      cache_(cache),
      planes_per_block_(planes_in(cache)),
      block_stride_(static_cast<int64_t>(cache.block_stride) / plane_bytes(cache)),
      planes_(launch.memory.items(cache.location, to_scalar_type(cache.dtype),
                                  {kBlockTokens, cache.head_dim})) {
  TORCH_CHECK(cache.block_stride % plane_bytes(cache) == 0, "the layers' heads differ in width");
}

// A block is cleared at its first token, since a weight of 0 would not hide a stale NaN.
void PagedCache::write(const at::Tensor& entries) const {
  const Writes& writes =
      step_.once({planes_per_block_, block_stride_, cache_.window}, [&] { return plan_writes(); });
  if (writes.new_planes.defined()) planes_.index_fill_(0, writes.new_planes, 0);
  planes_.flatten(0, 1).index_copy_(0, writes.slots, entries.flatten(0, 1).to(planes_.dtype()));
}

PagedCache::Writes PagedCache::plan_writes() const {
  const Batch& batch = step_.batch;
  std::vector<int64_t> new_planes;
  std::vector<int64_t> slots(batch.rows() * planes_per_block_);
  for (const Chunk& chunk : batch.chunks) {
    for (int64_t row = 0; row < chunk.rows; ++row) {
      const int64_t entry = chunk.table_for(cache_.window) + (chunk.position + row) / kBlockTokens;
      const int64_t slot = (chunk.position + row) % kBlockTokens;
      for (int64_t i = 0; i < planes_per_block_; ++i) {
        const int64_t plane = batch.block_table[entry] * block_stride_ + i;
        slots[(chunk.first_row + row) * planes_per_block_ + i] = plane * kBlockTokens + slot;
        if (slot == 0) new_planes.push_back(plane);
      }
    }
  }
  return {new_planes.empty() ? at::Tensor() : step_.accelerator.upload(new_planes),
          step_.accelerator.upload(slots)};
}

at::Tensor PagedCache::attend(const at::Tensor& queries, const Scoring& scoring) const {
  const int64_t per_row = queries.size(0) * queries.size(2);
  const Reads& reads = step_.once({planes_per_block_, block_stride_, cache_.window, per_row},
                                  [&] { return plan_reads(per_row); });
  std::vector<at::Tensor> results;
  results.reserve(reads.groups.size());
  for (const Sequences& group : reads.groups) results.push_back(attend_in(group, queries, scoring));
  return select_rows(results.size() == 1 ? results.front() : at::cat(results, 1), reads.results);
}

PagedCache::Reads PagedCache::plan_reads(int64_t queries_per_row) const {
  constexpr int64_t kCopiesOfScores = 3;
  const AttentionCost cost{
      static_cast<int64_t>(block_bytes(cache_)),
      kCopiesOfScores * kBlockTokens * queries_per_row * int64_t{sizeof(float)}, cache_.window};
  Reads reads;
  std::vector<int64_t> results(step_.batch.rows());
  int64_t padded_rows = 0;
  for (const std::vector<Chunk>& group :
       group_by_size(cut_to_fit(step_.batch.chunks, cost), cost)) {
    const int64_t rows = reads.groups.emplace_back(pad_together(group)).rows;
    for (const Chunk& chunk : group) {
      std::iota(&results[chunk.first_row], &results[chunk.first_row] + chunk.rows, padded_rows);
      padded_rows += rows;
    }
  }
  reads.results = upload_selection(step_, results, padded_rows);
  return reads;
}

// Each is padded with its own last row and last block, so that it reads nothing of another's.
PagedCache::Sequences PagedCache::pad_together(const std::vector<Chunk>& chunks) const {
  const int64_t rows = std::ranges::max(chunks, {}, &Chunk::rows).rows;
  const int window = cache_.window;
  int64_t blocks = 0;
  for (const Chunk& chunk : chunks) blocks = std::max(blocks, blocks_of(chunk, window));
  std::vector<int64_t> first_planes;
  std::vector<int64_t> queries;
  std::vector<int64_t> positions;  // From the start of the chunk's first block.
  for (const Chunk& chunk : chunks) {
    const int64_t first = first_block_of(chunk, window);
    for (int64_t i = 0; i < blocks; ++i) {
      const int64_t entry =
          chunk.table_for(window) + first + std::min(i, blocks_of(chunk, window) - 1);
      first_planes.push_back(step_.batch.block_table[entry] * block_stride_);
    }
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t row = std::min<int64_t>(i, chunk.rows - 1);
      queries.push_back(chunk.first_row + row);
      positions.push_back(chunk.position + row - first * kBlockTokens);
    }
  }
  const Accelerator& device = step_.accelerator;
  const auto count_to = [&](int64_t end) { return at::arange(end, device.options(at::kLong)); };
  const at::Tensor keys = count_to(blocks * kBlockTokens);
  const at::Tensor last_keys = device.upload(positions).view({-1, rows, 1, 1});
  const at::Tensor is_hidden = keys > last_keys;
  if (window > 0) is_hidden.logical_or_(keys <= last_keys - window);
  return {
      .count = std::ssize(chunks),
      .rows = rows,
      .planes = (count_to(planes_per_block_).unsqueeze(1) + device.upload(first_planes)).flatten(),
      .queries = upload_selection(step_, queries, step_.batch.rows()),
      .mask = at::zeros_like(is_hidden, at::kFloat).masked_fill_(is_hidden, -INFINITY)};
}

at::Tensor PagedCache::attend_in(const Sequences& sequences, const at::Tensor& queries,
                                 const Scoring& scoring) const {
  const int64_t heads = cache_.heads;
  const int64_t products = heads * sequences.count;
  const int64_t length = sequences.mask.size(-1);
  const at::Tensor copies =
      planes_.index_select(0, sequences.planes).view({-1, products, length, cache_.head_dim});
  const at::Tensor keys = copies[0];
  const at::Tensor values =
      cache_.latent_dim > 0 ? keys.narrow(2, 0, cache_.latent_dim) : copies[1];

  const at::Tensor own = select_rows(queries, sequences.queries);
  const at::Tensor scores = wide_product(own.reshape({products, -1, cache_.head_dim}), keys.mT())
                                .view({heads, sequences.count, sequences.rows, -1, length});
  const at::Tensor weights = weigh(scores, sequences.mask, scoring).to(values.dtype());
  return wide_product(weights.reshape({products, -1, length}), values)
      .view({heads, own.size(1), own.size(2), -1});
}

}  // namespace lockstep::aten
