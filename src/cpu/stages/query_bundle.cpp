#include "cpu/stages/query_bundle.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lockstep::cpu {
namespace {

constexpr size_t kValuePanelFloats = kBlockTokens * kPanelWidth;

size_t head_stride(const KvLayout& layout) { return round_up(layout.key_dim, kPanelWidth); }

}  // namespace

size_t QueryBundle::scratch_floats(const KvLayout& layout) {
  return kValuePanelFloats + kCapacity * (kScoreStride + 2 * head_stride(layout));
}

QueryBundle::QueryBundle(const KernelSet& kernels, const KvLayout& layout, const Scoring& scoring,
                         float* scratch)
    : kernels_(kernels),
      tiles_(kernels.tiles(layout.dtype)),
      layout_(layout),
      scoring_(scoring),
      factor_(scoring.soft_cap > 0 ? 1 : scoring.scale),
      head_stride_(head_stride(layout)),
      value_panel_(reinterpret_cast<std::byte*>(scratch)),
      scores_(scratch + kValuePanelFloats),
      queries_(scores_ + kCapacity * kScoreStride),
      sums_(queries_ + kCapacity * head_stride_) {}

void QueryBundle::add_query(const std::byte* query, int32_t position, const int32_t* blocks,
                            std::byte* out) {
  const int row = rows_.count++;
  float* const lanes = queries_ + row * head_stride_;
  lanes[layout_.key_bytes / kLineBytes - 1] = 0;  // An odd head fills only half of it.
  std::memcpy(lanes, query, row_bytes(layout_.dtype, layout_.key_dim));
  std::fill_n(sums_ + row * head_stride_, head_stride_, 0.0F);

  const int first_block = first_key(position, scoring_.window) / kBlockTokens;
  const int block_count = position / kBlockTokens + 1;
  const Sequence* last = sequence_count_ > 0 ? &sequences_[sequence_count_ - 1] : nullptr;
  if (last == nullptr || last->blocks != blocks || last->first_block != first_block ||
      last->block_count != block_count) {
    sequences_[sequence_count_++] = {blocks, first_block, block_count, row, 0};
  }
  ++sequences_[sequence_count_ - 1].rows;
  positions_[row] = position;
  outs_[row] = out;
  rows_.max[row] = -INFINITY;
  rows_.total[row] = 0;
}

// The softmax starts as if it had seen one key already, whose value is 0.
void QueryBundle::add_sink(float score) {
  rows_.max[rows_.count - 1] = score / factor_;
  rows_.total[rows_.count - 1] = 1;
}

void QueryBundle::attend(const KvHead& head, const std::byte* afterwards) {
  const std::span sequences(sequences_, sequence_count_);
  const Sequence& longest = *std::ranges::max_element(sequences, {}, &Sequence::block_count);
  const int earliest = std::ranges::min(sequences, {}, &Sequence::first_block).first_block;
  for (int first = earliest - earliest % kSpanBlocks; first < longest.block_count;
       first += kSpanBlocks) {
    const std::span<const Pass> passes = plan_span(head, first);
    score(passes);
    weigh(first * kBlockTokens);
    const int next = first + kSpanBlocks;
    add_values(passes, next < longest.block_count ? head.block(longest.blocks[next]) : afterwards);
  }
  for (int row = 0; row < rows_.count; ++row) {
    float* sums = sums_ + row * head_stride_;
    kernels_.scale(sums, 1 / rows_.total[row], layout_.value_dim);
    kernels_.store(outs_[row], layout_.dtype, sums, layout_.value_dim);
  }
}

std::span<const QueryBundle::Pass> QueryBundle::plan_span(const KvHead& head, int first_block) {
  Pass* end = passes_;
  for (int index = 0; index < kSpanBlocks; ++index) {
    const std::byte* previous = nullptr;
    for (const Sequence& sequence : std::span(sequences_, sequence_count_)) {
      const bool reaches =
          first_block + index >= sequence.first_block && first_block + index < sequence.block_count;
      const std::byte* block = reaches ? head.block(sequence.blocks[first_block + index]) : nullptr;
      if (reaches && block != previous) *end++ = {block, index, sequence.first_row, 0};
      if (reaches) end[-1].rows += sequence.rows;
      previous = block;
    }
  }
  return {passes_, end};
}

// The tiles take turns at the prefetch.
void QueryBundle::multiply(int rows, Tile tile, const std::byte* ahead) const {
  const int64_t count = ceil_div(rows, tiles_.max_rows);
  tile.prefetch = ahead;
  tile.prefetch_step = kLineBytes / count;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t share = even_share(rows, count, i).size();
    tiles_(share, tile);
    tile.in += share * tile.in_stride;
    tile.out += share * tile.out_stride;
    tile.prefetch += tile.lines * tile.prefetch_step;
  }
}

void QueryBundle::score(std::span<const Pass> passes) const {
  for (const Pass& pass : passes) {
    const bool is_last = &pass == &passes.back();
    multiply(pass.rows,
             {.in = reinterpret_cast<const std::byte*>(queries_ + pass.first_row * head_stride_),
              .in_stride = head_stride_ * sizeof(float),
              .panel = pass.block,
              .lines = static_cast<int64_t>(layout_.key_bytes / kLineBytes),
              .out = scores_ + pass.first_row * kScoreStride + pass.index * kBlockTokens,
              .out_stride = kScoreStride},
             is_last ? passes[0].block + layout_.value_offset() : (&pass)[1].block);
  }
}

// Caps the scores that a row sees, and hides those before its window. Returns where they end.
int QueryBundle::hide_keys(int row, int span_start) {
  const int begin = std::max(first_key(positions_[row], scoring_.window) - span_start, 0);
  const int end = std::min(positions_[row] + 1 - span_start, kSpanBlocks * kBlockTokens);
  if (end <= begin) return 0;
  float* const scores = scores_ + row * kScoreStride;
  std::fill_n(scores, begin, -INFINITY);
  if (scoring_.soft_cap > 0)
    kernels_.soft_cap(scores + begin, scores + begin, scoring_.scale, scoring_.soft_cap,
                      end - begin);
  return end;
}

// Turns the scores into weights, and rescales what the rows have summed so far.
void QueryBundle::weigh(int span_start) {
  for (int row = 0; row < rows_.count; ++row) rows_.visible[row] = hide_keys(row, span_start);
  kernels_.weigh_scores(rows_, scores_, kScoreStride, factor_, layout_.dtype);
  for (int row = 0; span_start > 0 && row < rows_.count; ++row) {
    if (rows_.visible[row] > 0 && rows_.decay[row] != 1)
      kernels_.scale(sums_ + row * head_stride_, rows_.decay[row], layout_.value_dim);
  }
}

void QueryBundle::add_values(std::span<const Pass> passes, const std::byte* afterwards) const {
  const size_t block_weights = kBlockTokens * size_of(layout_.dtype);
  for (const Pass& pass : passes) {
    const bool is_last = &pass == &passes.back();
    const std::byte* next = is_last ? afterwards : (&pass)[1].block + layout_.value_offset();
    const auto* weights =
        reinterpret_cast<const std::byte*>(scores_ + pass.first_row * kScoreStride);
    for (size_t panel = 0; panel < layout_.value_panels; ++panel) {
      multiply(pass.rows,
               {.in = weights + pass.index * block_weights,
                .in_stride = kScoreStride * sizeof(float),
                .panel = layout_.value_panel(pass.block, panel, value_panel_),
                .lines = static_cast<int64_t>(layout_.value_panel_bytes / kLineBytes),
                .out = sums_ + pass.first_row * head_stride_ + panel * kPanelWidth,
                .out_stride = head_stride_,
                .accumulate = true},
               next + panel * layout_.value_panel_bytes);
    }
  }
}

}  // namespace lockstep::cpu
