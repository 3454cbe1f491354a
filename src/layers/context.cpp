#include "layers/context.h"

namespace lockstep::layers {

Split Split::scaled(int64_t factor) const {
  Split result{total * factor, own.scaled(factor), widths};
  for (int64_t& width : result.widths) width *= factor;
  return result;
}

Context::Context(const Platform& platform, Dtype dtype, int rank, int size, const Memory& memory)
    : platform_(platform),
      dtype_(dtype),
      rank_(rank),
      size_(size),
      memory_(memory),
      table_(platform, memory.weights) {}

Split Context::split(int64_t total, int64_t granule) const {
  Split split{.total = total};
  for (int rank = 0; rank < size_; ++rank) {
    const Range whole = even_share(ceil_div(total, granule), size_, rank).scaled(granule);
    const Range share{std::min(whole.begin, total), std::min(whole.end, total)};
    split.widths.push_back(share.size());
    if (rank == rank_) split.own = share;
  }
  return split;
}

Weight Context::matrix(std::string name, int64_t outputs, int64_t inputs, Range own) {
  const Box box{{own.begin, 0}, {own.size(), inputs}};
  return table_.declare({std::move(name), {outputs, inputs}, box}, dtype_);
}

Weight Context::vector(std::string name, int64_t size, Range own) {
  return table_.declare({std::move(name), {size}, {{own.begin}, {own.size()}}}, dtype_);
}

KvCache Context::kv_cache(int heads, int head_dim) {
  const KvCache cache{memory_.kv_cache + kv_block_bytes_, memory_.kv_block_stride, dtype_, heads,
                      head_dim};
  kv_block_bytes_ += platform_.kv_block_bytes(dtype_, heads, head_dim);
  return cache;
}

}  // namespace lockstep::layers
