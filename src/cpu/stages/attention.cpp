// Causal attention with a running softmax, over spans of keys that are aligned to absolute
// positions. A query sees the same arithmetic in prefill and decode, whatever shares its tile: keys
// that lie in its future get the weight 0, which changes no sum.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/stages/kv_view.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kSpanBlocks = 8;
constexpr int64_t kSpan = kSpanBlocks * kBlockTokens;
// An odd number of cache lines, so that a tile's rows don't compete for the same cache sets.
constexpr int64_t kScoreStride = kSpan + kCacheLine / sizeof(float);

// A latent cache's value panels are made anew for each tile, so its tiles are taller.
constexpr int64_t kMaxLatentQueries = 2 * kMaxTileRows;

// Some queries of one sequence that read one KV head: the heads of a group, and in
// prefill several tokens, share each load of the cache.
class QueryTile {
 public:
  static int64_t capacity(const KernelSet& kernels, const KvCache& cache) {
    return cache.latent_dim > 0 ? kMaxLatentQueries : kernels.tiles(cache.dtype).max_rows;
  }

  static size_t scratch_floats(const KernelSet& kernels, const KvCache& cache) {
    constexpr size_t kValuePanelFloats = kBlockTokens * kPanelWidth;
    return kValuePanelFloats + capacity(kernels, cache) * 2 * (kScoreStride + head_stride(cache));
  }

  QueryTile(const KernelSet& kernels, const KvView& kv, float scale, float* scratch)
      : kernels_(kernels),
        tiles_(kernels.tiles(kv.cache.dtype)),
        kv_(kv),
        scale_(scale),
        capacity_(capacity(kernels, kv.cache)),
        head_stride_(head_stride(kv.cache)),
        value_panel_(reinterpret_cast<std::byte*>(scratch)),
        scores_(scratch + kBlockTokens * kPanelWidth),
        weights_(scores_ + capacity_ * kScoreStride),
        queries_(weights_ + capacity_ * kScoreStride),
        sums_(queries_ + capacity_ * head_stride_) {}

  /// Positions must not decrease.
  void add_query(const std::byte* query, int64_t position, std::byte* out) {
    float* const lanes = queries_ + count_ * head_stride_;
    lanes[kv_.layout.key_bytes / kLineBytes - 1] = 0;  // An odd head fills only half of it.
    std::memcpy(lanes, query, row_bytes(kv_.cache.dtype, kv_.cache.head_dim));
    std::fill_n(sums_ + count_ * head_stride_, head_stride_, 0.0F);
    rows_[count_++] = {.position = position, .out = out};
  }

  /// `keys_of(index)` is the KV head's part of the sequence's block of that index; `afterwards` is
  /// what to prefetch last.
  template <typename KeysOf>
  void attend(const KeysOf& keys_of, const std::byte* afterwards) {
    const int64_t blocks = rows_[count_ - 1].position / kBlockTokens + 1;
    for (int64_t first = 0; first < blocks; first += kSpanBlocks) {
      const int64_t count = std::min(kSpanBlocks, blocks - first);
      const std::byte* span[kSpanBlocks];
      for (int64_t i = 0; i < count; ++i) span[i] = keys_of(first + i);
      score(span, count);
      for (int row = 0; row < count_; ++row) weigh(row, first * kBlockTokens, count * kBlockTokens);
      add_values(span, count, first + count < blocks ? keys_of(first + count) : afterwards);
    }
    for (int row = 0; row < count_; ++row) {
      float* sums = sums_ + row * head_stride_;
      kernels_.scale(sums, 1 / rows_[row].total, kv_.layout.value_dim);
      kernels_.store(rows_[row].out, kv_.cache.dtype, sums, kv_.layout.value_dim);
    }
  }

 private:
  struct Row {
    int64_t position = 0;
    std::byte* out = nullptr;
    float max = -INFINITY;
    float total = 0;
  };

  static size_t head_stride(const KvCache& cache) { return round_up(cache.head_dim, kPanelWidth); }

  void multiply(Tile tile) const {
    for (int rest = count_; rest > 0; rest -= tiles_.max_rows) {
      tiles_(std::min(rest, tiles_.max_rows), tile);
      tile.in += tiles_.max_rows * tile.in_stride;
      tile.out += tiles_.max_rows * tile.out_stride;
    }
  }

  void score(const std::byte* const* span, int64_t blocks) const {
    for (int64_t i = 0; i < blocks; ++i) {
      multiply({.in = reinterpret_cast<const std::byte*>(queries_),
                .in_stride = head_stride_ * sizeof(float),
                .panel = span[i],
                .lines = static_cast<int64_t>(kv_.layout.key_bytes / kLineBytes),
                .out = scores_ + i * kBlockTokens,
                .out_stride = kScoreStride,
                .prefetch = i + 1 < blocks ? span[i + 1] : span[0] + kv_.layout.value_offset(),
                .prefetch_step = kLineBytes});
    }
  }

  // Turns a row's scores into weights in the cache's dtype, and rescales what it has summed so far.
  void weigh(int index, int64_t first_key, int64_t keys) {
    Row& row = rows_[index];
    float* scores = scores_ + index * kScoreStride;
    const int64_t visible = std::min(row.position + 1 - first_key, keys);
    const float max = std::max(kernels_.max(scores, visible), row.max);
    if (first_key > 0 && max != row.max) {
      float decay = 0;
      kernels_.exp_sum(&decay, &row.max, max, scale_, 1);
      kernels_.scale(sums_ + index * head_stride_, decay, kv_.layout.value_dim);
      row.total *= decay;
    }
    row.max = max;
    row.total += kernels_.exp_sum(scores, scores, max, scale_, visible);
    std::fill(scores + visible, scores + keys, 0.0F);
    kernels_.store(weights_ + index * kScoreStride, kv_.cache.dtype, scores, keys);
  }

  void add_values(const std::byte* const* span, int64_t blocks, const std::byte* afterwards) const {
    const KvLayout& layout = kv_.layout;
    const size_t block_weights = kBlockTokens * size_of(kv_.cache.dtype);
    for (int64_t i = 0; i < blocks; ++i) {
      const std::byte* next = i + 1 < blocks ? span[i + 1] + layout.value_offset() : afterwards;
      for (size_t panel = 0; panel < layout.value_panels; ++panel) {
        const size_t offset = panel * layout.value_panel_bytes;
        multiply({.in = reinterpret_cast<const std::byte*>(weights_) + i * block_weights,
                  .in_stride = kScoreStride * sizeof(float),
                  .panel = layout.value_panel(span[i], panel, value_panel_),
                  .lines = static_cast<int64_t>(layout.value_panel_bytes / kLineBytes),
                  .out = sums_ + panel * kPanelWidth,
                  .out_stride = head_stride_,
                  .accumulate = true,
                  .prefetch = next + offset,
                  .prefetch_step = kLineBytes});
      }
    }
  }

  const KernelSet& kernels_;
  const TileKernels& tiles_;
  const KvView& kv_;
  float scale_;
  int64_t capacity_;
  size_t head_stride_;
  std::byte* value_panel_;
  float* scores_;
  float* weights_;
  float* queries_;
  float* sums_;
  Row rows_[kMaxLatentQueries];
  int count_ = 0;
};

// A task is one segment and one KV head. A segment lies in one block, so each of its queries sees
// at least one key of every span.
class AttentionStage : public Stage {
 public:
  AttentionStage(const StageContext& context, const op::PagedAttention& attention, const Matrix& in,
                 const Matrix& out)
      : kernels_(context.kernels),
        attention_(attention),
        kv_(context.memory, attention.cache),
        in_(in),
        out_(out) {}

  size_t scratch_floats() const override { return QueryTile::scratch_floats(kernels_, kv_.cache); }
  std::string_view name() const override { return "attention"; }

  // A block that several sequences share counts for each.
  Work work(const Step& step) const override {
    double keys = 0;
    double pairs = 0;
    for (const Chunk& chunk : step.batch.chunks) {
      keys += chunk.position + chunk.rows;
      pairs += chunk.rows * (chunk.position + (chunk.rows + 1) / 2.0);
    }
    const auto block_bytes = static_cast<double>(kv_.cache.heads * kv_.layout.head_bytes());
    return {2 * pairs * static_cast<double>(in_.type.width + out_.type.width),
            keys * block_bytes / kBlockTokens};
  }

  void run(const Step& step, ThreadTeam::Member& member, float* scratch) override {
    const int heads = kv_.cache.heads;
    const int64_t tasks = std::ssize(step.segments) * heads;
    member.for_each(tasks, [&](int64_t task) {
      const int64_t next = std::min(task + 1, tasks - 1);
      const std::byte* afterwards =
          kv_.keys(step.batch, step.segments[next / heads], 0, next % heads);
      attend(step.batch, step.segments[task / heads], task % heads, afterwards, scratch);
    });
  }

 private:
  // This rank's query heads that read one of its KV heads.
  Range query_heads(int64_t kv_head) const {
    const int64_t first = kv_head * attention_.group_size - attention_.first_head;
    const int64_t heads = in_.type.width / kv_.cache.head_dim;
    return {std::max<int64_t>(first, 0), std::min(first + attention_.group_size, heads)};
  }

  void attend(const Batch& batch, const Chunk& segment, int64_t kv_head,
              const std::byte* afterwards, float* scratch) const {
    const Range heads = query_heads(kv_head);
    const int64_t queries = segment.rows * heads.size();
    const int64_t tile_count = ceil_div(queries, QueryTile::capacity(kernels_, kv_.cache));
    for (int64_t index = 0; index < tile_count; ++index) {
      QueryTile tile(kernels_, kv_, attention_.scale, scratch);
      const Range share = even_share(queries, tile_count, index);
      for (int64_t query = share.begin; query < share.end; ++query) {
        const int64_t token = query / heads.size();
        const int64_t row = segment.first_row + token;
        const int64_t head = heads.begin + query % heads.size();
        tile.add_query(in_.at(row, head * kv_.cache.head_dim), segment.position + token,
                       out_.at(row, head * kv_.layout.value_dim));
      }
      tile.attend([&](int64_t block) { return kv_.keys(batch, segment, block, kv_head); },
                  afterwards);
    }
  }

  const KernelSet& kernels_;
  op::PagedAttention attention_;
  KvView kv_;
  Matrix in_;
  Matrix out_;
};

}  // namespace

StagePtr make_attention(const StageContext& context, const op::PagedAttention& attention,
                        const Matrix& queries, const Matrix& out) {
  return std::make_unique<AttentionStage>(context, attention, queries, out);
}

StagePtr make_attention(const StageContext& context, const Op& op) {
  return make_attention(context, std::get<op::PagedAttention>(op.operation), context.input(op),
                        context.output(op));
}

}  // namespace lockstep::cpu
