#include "cpu/stages/query_bundle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/runtime/prefetch.h"

namespace lockstep::cpu {
namespace {

// How many blocks ahead of the tiles their pages are touched.
constexpr size_t kTouchDistance = 5;
// Fewer rows wait for memory, and so read each block whole. More keep their sums in registers.
constexpr int64_t kRowsToChainValues = 9;
constexpr size_t kValuePanelFloats = size_t{kBlockTokens} * kPanelWidth;

size_t head_stride(const KvLayout& layout) { return round_up(layout.key_dim, kPanelWidth); }

size_t decoded_floats(const KvLayout& layout) {
  return layout.is_fp8 ? 2 * std::max(layout.key_bytes, layout.value_panel_bytes) / sizeof(float)
                       : 0;
}

}  // namespace

size_t QueryBundle::scratch_floats(const KvLayout& layout) {
  return kValuePanelFloats + decoded_floats(layout) + Softmaxes::kCapacity * kScoreStride +
         kCapacity * (2 * head_stride(layout));
}

QueryBundle::QueryBundle(const KernelSet& kernels, const KvLayout& layout, const Scoring& scoring,
                         float* scratch)
    : kernels_(kernels),
      tiles_(kernels.tiles(layout.dtype)),
      layout_(layout),
      converts_(layout.is_fp8 || layout.is_latent),
      scoring_(scoring),
      factor_(scoring.soft_cap > 0 ? 1 : scoring.scale),
      head_stride_(head_stride(layout)),
      transposed_(reinterpret_cast<std::byte*>(scratch)),
      decoded_(reinterpret_cast<std::byte*>(scratch + kValuePanelFloats)),
      scores_(scratch + kValuePanelFloats + decoded_floats(layout)),
      queries_(scores_ + Softmaxes::kCapacity * kScoreStride),
      sums_(queries_ + kCapacity * head_stride_) {}

void QueryBundle::add_query(const std::byte* query, const Sight& sight, std::byte* out) {
  const int row = count_++;
  float* const lanes = queries_ + row * head_stride_;
  lanes[layout_.key_lines - 1] = 0;  // An odd head fills only half of it.
  std::memcpy(lanes, query, row_bytes(layout_.dtype, layout_.key_dim));
  std::fill_n(sums_ + row * head_stride_, head_stride_, 0.0F);
  prefetch_for_writing(out, row_bytes(layout_.dtype, layout_.value_dim));
  sights_[row] = sight;
  outs_[row] = out;
  max_[row] = -INFINITY;
  total_[row] = 0;
}

// The softmax starts as if it had seen one key already, whose value is 0.
void QueryBundle::add_sink(float score) {
  max_[count_ - 1] = score / factor_;
  total_[count_ - 1] = 1;
}

void QueryBundle::attend(const KvHead& head, const HeadBlocks& afterwards) {
  KeyRuns runs(std::span(sights_, count_));
  for (std::optional<KeyRun> run = runs.next(); run;) {
    const std::optional<KeyRun> next = runs.next();
    take_turns(*run, {head, run->table, run->blocks},
               next ? HeadBlocks(head, next->table, next->blocks) : afterwards);
    run = next;
  }
  for (int row = 0; row < count_; ++row) {
    float* sums = sums_ + row * head_stride_;
    kernels_.scale(sums, 1 / total_[row], layout_.value_dim);
    kernels_.store(outs_[row], layout_.dtype, sums, layout_.value_dim);
  }
}

void QueryBundle::take_turns(const KeyRun& run, const HeadBlocks& blocks, const HeadBlocks& next) {
  const std::byte* reads[4 * kSpanBlocks + kTouchDistance];
  const std::byte** end = reads;
  for (const HeadBlocks* some : {&blocks, &next}) {
    for (const std::byte* block : some->starts()) *end++ = block;
    for (const std::byte* block : some->starts()) *end++ = block + layout_.value_offset();
  }
  std::fill(end, std::end(reads), end[-1]);

  // A panel that has to be converted should serve more than one tile.
  const int64_t turns =
      ceil_div(run.queries.size(), converts_ ? Softmaxes::kCapacity : kMaxTileRows);
  const size_t count = blocks.starts().size();
  for (int64_t i = 0; i < turns; ++i) {
    // A second turn finds the run in the cache, and so fetches the next one.
    const Turn turn{.rows = even_share(run.queries.size(), turns, i).shifted(run.queries.begin),
                    .span = run.span,
                    .first_block = run.blocks.begin % kSpanBlocks,
                    .blocks = count,
                    .reads = reads,
                    .prefetches = reads + (i == 1 ? 2 * count : 1)};
    score(turn);
    weigh(turn);
    add_values(turn);
  }
}

void QueryBundle::multiply(int64_t rows, const TileChain& chain) const {
  const bool is_plain_bfloat16 = layout_.dtype == Dtype::kBF16 && !converts_;
  if (is_plain_bfloat16 && kernels_.bfloat16_chains[0] != nullptr)
    return kernels_.bfloat16_chains[rows - 1](chain);

  const int64_t parts = ceil_div(rows, tiles_.max_rows);
  const int64_t part_rows = ceil_div(rows, parts);
  for (size_t i = 0; i < chain.count; ++i) {
    Tile tile = chain.tile;
    if (tile.accumulate) {
      tile.in += i * tile.lines * kLaneBytes;
    } else {
      tile.out += i * kPanelWidth;
    }
    tile.panel = chain.panels[i] + chain.offset;
    tile.prefetch = chain.prefetches[i] + chain.offset;
    tile.prefetch_step = kLineBytes;
    if (converts_) convert(tile, chain.offset);
    for (int64_t left = rows; left > 0; left -= part_rows) {
      tiles_(std::min(left, part_rows), tile);
      tile.in += part_rows * tile.in_stride;
      tile.out += part_rows * tile.out_stride;
    }
  }
}

// Makes the tile's panel from what the cache holds, that far into the keys or values.
void QueryBundle::convert(Tile& tile, size_t offset) const {
  // The values of a latent cache are some lines of its keys.
  const bool transposes = layout_.is_latent && tile.accumulate;
  int64_t lines = tile.lines;
  if (transposes)
    lines = std::min<int64_t>(lines, layout_.key_lines - offset / layout_.line_bytes());
  if (layout_.is_fp8) {
    kernels_.decode_fp8({.codes = tile.panel,
                         .lines = ceil_div(lines, 2),
                         .out = decoded_,
                         .prefetch = tile.prefetch,
                         .prefetch_step = std::exchange(tile.prefetch_step, 0)});
    tile.panel = decoded_;
  }
  if (transposes) tile.panel = layout_.transpose_keys(tile.panel, lines, transposed_);
}

void QueryBundle::score(const Turn& turn) const {
  for (size_t i = 0; i < turn.blocks; ++i)
    touch_pages(turn.prefetches[i + kTouchDistance], layout_.key_bytes);
  const float* queries = queries_ + turn.rows.begin * head_stride_;
  multiply(turn.rows.size(), {.tile = {.in = reinterpret_cast<const std::byte*>(queries),
                                       .in_stride = head_stride_ * sizeof(float),
                                       .lines = layout_.key_lines,
                                       .out = scores_ + turn.first_block * kBlockTokens,
                                       .out_stride = kScoreStride},
                              .panels = turn.reads,
                              .prefetches = turn.prefetches,
                              .count = turn.blocks});
}

// Caps the scores that a query sees, and hides those before its window. Returns where they end.
int QueryBundle::hide_keys(const Sight& sight, int span, float* scores) const {
  const int begin = std::max(sight.first - span * kSpanTokens, 0);
  const int end = std::min(sight.last + 1 - span * kSpanTokens, kSpanTokens);
  std::fill_n(scores, begin, -INFINITY);
  if (scoring_.soft_cap > 0)
    kernels_.soft_cap(scores + begin, scores + begin, scoring_.scale, scoring_.soft_cap,
                      end - begin);
  return end;
}

// Turns the scores into weights, and rescales what the rows have summed so far.
void QueryBundle::weigh(const Turn& turn) {
  const int64_t first = turn.rows.begin;
  Softmaxes rows;
  rows.count = static_cast<int>(turn.rows.size());
  rows.max = max_ + first;
  rows.total = total_ + first;
  for (int row = 0; row < rows.count; ++row)
    rows.visible[row] = hide_keys(sights_[first + row], turn.span, scores_ + row * kScoreStride);
  kernels_.weigh_scores(rows, scores_, kScoreStride, factor_, layout_.dtype);
  for (int row = 0; turn.span > 0 && row < rows.count; ++row) {
    if (rows.decay[row] != 1)
      kernels_.scale(sums_ + (first + row) * head_stride_, rows.decay[row], layout_.value_dim);
  }
}

void QueryBundle::add_values(const Turn& turn) const {
  const size_t block_weights = kBlockTokens * size_of(layout_.dtype);
  const auto* weights = reinterpret_cast<const std::byte*>(scores_);
  const size_t count = turn.rows.size() < kRowsToChainValues ? 1 : turn.blocks;
  for (size_t i = 0; i < turn.blocks; i += count) {
    touch_pages(turn.prefetches[turn.blocks + i + kTouchDistance], layout_.key_bytes);
    for (size_t panel = 0; panel < layout_.value_panels; ++panel) {
      multiply(turn.rows.size(),
               {.tile = {.in = weights + (turn.first_block + i) * block_weights,
                         .in_stride = kScoreStride * sizeof(float),
                         .lines = layout_.value_lines,
                         .out = sums_ + turn.rows.begin * head_stride_ + panel * kPanelWidth,
                         .out_stride = head_stride_,
                         .accumulate = true},
                .panels = turn.reads + turn.blocks + i,
                .prefetches = turn.prefetches + turn.blocks + i,
                .count = count,
                .offset = panel * layout_.value_panel_bytes});
    }
  }
}

}  // namespace lockstep::cpu
