#include "cuda/workloads.h"

#include "cuda/emulator/tensor_core.h"
#include "program/batch_writer.h"

namespace lockstep::gpu {
namespace {

template <typename T>
Matrix as_matrix(T* data, int width) {
  return {reinterpret_cast<std::byte*>(data), padded(width), width};
}

}  // namespace

RandomProduct::RandomProduct(int row_count, int column_count, int product_depth, int spread)
    : rows(row_count),
      columns(column_count),
      depth(product_depth),
      x(random_rows(rows, depth, spread, 1)),
      weights(random_rows(columns, depth, spread, 2)) {}

std::vector<uint32_t> RandomProduct::run(Bench& bench, int tile) const {
  const size_t size = static_cast<size_t>(rows) * padded(columns);
  Product product{.x = as_matrix(bench.upload(x), depth),
                  .factor_count = 1,
                  .rows = bench.upload(std::vector{RowRange{0, rows}})};
  product.factors[0] = {.matrix = bench.upload(weights),
                        .out = as_matrix(bench.poisoned(size * sizeof(float)), columns),
                        .depth = depth};
  // One tile more than the rows need, as a graph's grid may have.
  multiply(bench.driver(), product, tile, ceil_div(rows, kTiles[tile].rows) + 1);
  return bench.download<uint32_t>(product.factors[0].out.data, size);
}

DenseProduct RandomProduct::cut_up(Bench& bench, bool is_gated) const {
  Product product{.x = as_matrix(bench.upload(x), depth),
                  .epilogue = is_gated ? Epilogue::kGated : Epilogue::kFloat,
                  .rows = bench.upload(std::vector{RowRange{0, rows}})};
  const Bf16* matrix = bench.upload(weights);
  for (const int width : is_gated ? std::vector{columns / 2} : std::vector{columns - 45, 40, 5}) {
    product.factors[product.factor_count++] = {
        .matrix = std::exchange(matrix, matrix + width * depth),
        .bias = width == 40 ? bench.upload(std::vector<float>(width, 0.375F)) : nullptr,
        .up = matrix,
        .out = as_matrix(bench.poisoned(sizeof(float) * rows * padded(width)), width),
        .depth = depth};
  }
  return {product};
}

RandomAttention::RandomAttention(Bench& bench, const KvShape& shape, int heads, int sequences,
                                 int shared_blocks)
    : bench_(bench), shared_blocks_(shared_blocks) {
  const size_t block_bytes = KvView::block_bytes(shape);
  const auto block_rows = static_cast<int>(block_bytes / sizeof(Bf16) / padded(shape.head_dim));
  cache_ = random_rows(sequences * kBlocksEach * block_rows, shape.head_dim, 3, 3);
  for (int i = 0; i < sequences * kBlocksEach; ++i)
    block_table_.push_back(block_of(i / kBlocksEach, i % kBlocksEach * kBlockTokens));

  const KvView cache{reinterpret_cast<std::byte*>(bench.upload(cache_)), block_bytes, shape};
  attention_ = {.cache = cache,
                .query_stride = shape.head_dim,
                .out_stride = cache.value_dim(),
                .heads = heads,
                .group_size = heads / shape.heads,
                .scale = 2 / std::sqrt(static_cast<float>(shape.head_dim))};
  shape_ = shape_of(bench.driver(), attention_);
  attention_.totals = reinterpret_cast<float*>(bench.poisoned(shape_.totals_bytes));
  geometry_ = {attention_.queries_per_row(), shape_.bundle_queries, shape.heads, shape_.blocks};
}

void RandomAttention::add_window(int window) {
  geometry_.window = attention_.cache.window = window;
  attention_.soft_cap = 4;
  for (int head = 0; head < attention_.heads; ++head)
    sinks_.push_back(5.5F - 3.0F * static_cast<float>(head));
  attention_.sinks = bench_.upload(sinks_);
}

int RandomAttention::block_of(int sequence, int position) const {
  const int block = position / kBlockTokens;
  return (block < shared_blocks_ ? 0 : sequence * kBlocksEach) + kBlocksEach - 1 - block;
}

std::vector<Bf16> RandomAttention::queries_of(int sequence, int position) const {
  const int width = attention_.heads * attention_.cache.shape.head_dim;
  return random_rows(1, width, 3, 7919 * (1000 * sequence + position + 1));
}

std::vector<std::vector<Bf16>> RandomAttention::run(const std::vector<Rows>& work, int partials) {
  std::vector<Chunk> chunks;
  std::vector<Bf16> queries;
  int rows = 0;
  for (const auto [sequence, position, count] : work) {
    const int table = sequence * kBlocksEach;
    chunks.push_back(
        {std::exchange(rows, rows + count), count, position, table, kNoAdapter, table});
    for (int i = 0; i < count; ++i)
      std::ranges::copy(queries_of(sequence, position + i), std::back_inserter(queries));
  }
  BatchNeeds needs{.attentions = {geometry_}};
  needs.attentions[0].partials = partials;
  const std::vector<TokenId> tokens(rows);
  std::byte* on_device = bench_.poisoned(1 << 16);
  const Batch batch{.tokens = tokens, .chunks = chunks, .block_table = block_table_};
  bench_.stream()->upload(on_device, write_batch(needs, batch, {rows, rows}, 0, on_device));

  Attention attention = attention_;
  const int width = attention.heads * attention.out_stride;
  attention.batch = reinterpret_cast<const DeviceBatch*>(on_device);
  attention.work = attention_work(attention.batch, 0);
  attention.queries = as_matrix(bench_.upload(queries), attention.heads * attention.query_stride);
  attention.out = as_matrix(bench_.poisoned(sizeof(Bf16) * rows * padded(width)), width);
  attention.partials = reinterpret_cast<float*>(bench_.poisoned(partials * shape_.partial_bytes));
  attend(bench_.driver(), attention, rows);

  std::vector<std::vector<Bf16>> results(rows);
  for (int row = 0; row < rows; ++row)
    results[row] = bench_.download<Bf16>(attention.out.row<Bf16>(row), width);
  return results;
}

void RandomAttention::poison_after(int sequence, int position) {
  const KvView& cache = attention_.cache;
  const int slot = position % kBlockTokens + 1;
  const std::vector nan(sizeof(Bf16) * (kBlockTokens - slot) * cache.stride(), std::byte{0xff});
  for (int head = 0; head < cache.shape.heads; ++head) {
    Bf16* key = cache.key(block_of(sequence, position), head, slot);
    for (Bf16* start : {key, key + cache.value_offset()})
      bench_.stream()->upload(reinterpret_cast<std::byte*>(start), nan);
  }
}

void RandomAttention::poison_before(int sequence, int position) {
  const KvView& cache = attention_.cache;
  for (int at = 0; at + kBlockTokens <= position; at += kBlockTokens) {
    bench_.stream()->upload(cache.start + block_of(sequence, at) * cache.block_stride,
                            std::vector(cache.block_stride, std::byte{0xff}));
  }
}

std::vector<double> RandomAttention::exact(int sequence, int position) const {
  KvView cache = attention_.cache;
  cache.start = reinterpret_cast<std::byte*>(const_cast<Bf16*>(cache_.data()));
  const std::vector<Bf16> queries = queries_of(sequence, position);
  std::vector<double> out;
  for (int head = 0; head < attention_.heads; ++head) {
    std::vector<double> sums(cache.value_dim());
    double total = sinks_.empty() ? 0 : std::exp(sinks_[head]);
    for (int at = first_key(position, cache.window); at <= position; ++at) {
      const Bf16* key =
          cache.key(block_of(sequence, at), head / attention_.group_size, at % kBlockTokens);
      double score = 0;
      for (int i = 0; i < cache.shape.head_dim; ++i)
        score += tensor_core::widen(key[i]) *
                 tensor_core::widen(queries[head * cache.shape.head_dim + i]);
      score *= attention_.scale;
      const double cap = attention_.soft_cap;
      const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
      total += weight;
      for (size_t i = 0; i < sums.size(); ++i)
        sums[i] += weight * tensor_core::widen(key[cache.value_offset() + i]);
    }
    for (const double sum : sums) out.push_back(sum / total);
  }
  return out;
}

}  // namespace lockstep::gpu
