#include "layers/context.h"

#include <numeric>

#include "base/error.h"

namespace lockstep::layers {
namespace {

void check_fp8_cache(const Platform& platform, std::string_view name, Dtype dtype) {
  if (!platform.traits().has_fp8_kv) {
    fail<InvalidArgument>(
        "the platform {} has no KV cache in fp8; leave out kv_cache_dtype, or use the platform cpu",
        name);
  }
  if (dtype != Dtype::kBF16) fail<InvalidArgument>("kv_cache_dtype fp8 needs the dtype bfloat16");
}

}  // namespace

Split Split::among(int ranks, int rank, int64_t total, int64_t granule) {
  Split split{.total = total};
  for (int other = 0; other < ranks; ++other) {
    const Range whole = even_share(ceil_div(total, granule), ranks, other).scaled(granule);
    const Range share{std::min(whole.begin, total), std::min(whole.end, total)};
    split.widths.push_back(share.size());
    if (other == rank) split.own = share;
  }
  return split;
}

Split Split::scaled(int64_t factor) const {
  Split result{total * factor, own.scaled(factor), widths};
  for (int64_t& width : result.widths) width *= factor;
  return result;
}

Context::Context(const Platform& platform, const EngineOptions& options, int rank,
                 const Memory& memory, const weights::NameRules& rules,
                 const weights::Precision& precision, Listing listing)
    : platform_(platform),
      options_(options),
      mesh_(mesh_of(options)),
      rank_(rank),
      memory_(memory),
      listing_(listing),
      table_(platform, precision, memory.weights, rules) {}

int64_t Context::weigh(const Build& part) const {
  Context first(platform_, options_, 0, {}, table_.rules(), table_.precision(), Listing::kOwn);
  part(first);
  return static_cast<int64_t>(first.table_.bytes());
}

// Each stage in turn comes as near as it can to an even share of what is left.
Range Context::divide_layers(std::span<const int64_t> costs) {
  if (stages() > std::ssize(costs)) {
    fail<InvalidArgument>("pipeline_parallel_size is {}, but the model has only {} layers",
                          stages(), costs.size());
  }
  layers_ = {};
  for (int stage = 0; stage <= mesh_.pp_rank(rank_); ++stage) {
    const int later = stages() - stage - 1;
    int64_t& end = layers_.end;
    layers_.begin = end;
    int64_t lacking = std::reduce(costs.begin() + end, costs.end()) / (later + 1);
    do {
      lacking -= costs[end++];
    } while (end + later < std::ssize(costs) && 2 * lacking >= costs[end]);
  }
  return layers_;
}

void Context::declare_elsewhere(const Build& part) {
  if (!lists_all_tensors()) return;
  Context other(platform_, options_, rank_, {}, table_.rules(), table_.precision());
  part(other);
  for (const auto& [name, shape, box] : other.table_.tensors()) rows(name, shape, {});
  for (const auto& [module, site] : other.lora_sites_)
    lora_sites_[module] = {site.inputs, site.outputs, {LoraSite::Part()}, /*is_elsewhere=*/true};
}

Split Context::split(int64_t total, int64_t granule) const {
  return Split::among(options_.tensor_parallel_size, mesh_.tp_rank(rank_), total, granule);
}

Split Context::split_expert(int64_t total) const {
  const int ranks = options_.expert_tensor_parallel_size;
  return Split::among(ranks, expert_rank() % ranks, total, kOutputGranule);
}

Weight Context::matrix(std::string name, int64_t outputs, int64_t inputs, Range own,
                       weights::WeightTable::Layout layout) {
  const Box box{{own.begin, 0}, {own.size(), inputs}};
  return table_.declare({std::move(name), {outputs, inputs}, box}, layout);
}

Weight Context::rows(std::string name, const Shape& shape, Range own) {
  return table_.declare(
      {std::move(name), shape, Box::whole(shape).narrow(0, own.begin, own.size())});
}

Weight Context::vector(std::string name, int64_t size, Range own) {
  return rows(std::move(name), {size}, own);
}

const LoraSite::Part* Context::add_lora_site(const std::string& module, int64_t inputs,
                                             int64_t outputs, Range own) {
  const std::string& drafts = table_.draft_prefix();
  if (!drafts.empty() && module.starts_with(drafts)) return nullptr;
  LoraSite& site = lora_sites_.try_emplace(module, LoraSite{inputs, outputs}).first->second;
  return &site.parts.emplace_back(LoraSite::Part{own});
}

KvCache Context::kv_cache(KvShape shape, int window) {
  // A window that no sequence outgrows changes nothing, and needs no pool of its own.
  if (options_.max_model_len && window >= *options_.max_model_len) window = 0;
  check_invariant(window == 0 || window_ == 0 || window == window_, "a model has one window");
  window_ = std::max(window_, window);
  shape.is_fp8 = options_.kv_cache_dtype == KvCacheDtype::kFp8;
  if (shape.is_fp8) check_fp8_cache(platform_, options_.platform, shape.dtype);
  const CacheKind kind = window > 0 ? CacheKind::kWindow : CacheKind::kFull;
  const Location start = memory_.caches[kind] + block_bytes_[kind];
  block_bytes_[kind] += platform_.kv_block_bytes(shape);
  return {shape, start, memory_.block_strides[kind], window};
}

RecurrentState Context::recurrent_state(int64_t floats) {
  constexpr int64_t kAlignment = 256;
  const Location start = memory_.caches.state + block_bytes_.state;
  block_bytes_.state += round_up(floats * int64_t{sizeof(float)}, kAlignment);
  return {start, memory_.block_strides.state};
}

ExpertSlots& Context::add_expert_slots(std::string block, int experts, bool has_bias) {
  const int run = options_.expert_tensor_parallel_size;
  const int runs = options_.data_parallel_size * options_.tensor_parallel_size / run;
  const int64_t slots = experts + options_.num_redundant_experts;
  expert_slots_.push_back({.block = std::move(block),
                           .experts = experts,
                           .has_bias = has_bias,
                           .slots = Split::among(runs, expert_rank() / run, slots, 1),
                           .first_part = table_.parts().size(),
                           .start = memory_.weights + table_.bytes(),
                           .placement = memory_.placements + slot_count_ * sizeof(int32_t),
                           .load = memory_.loads + slot_count_ * sizeof(int64_t)});
  slot_count_ += slots;
  return expert_slots_.back();
}

std::optional<Location> Context::token_slots() const {
  if (!platform_.traits().runs_ahead || stages() > 1) return std::nullopt;
  return memory_.token_slots;
}

Recorder Context::recorder(int max_rows) const {
  return {table_.precision().compute, max_rows, mesh_.tp_rank(rank_),
          options_.tensor_parallel_size};
}

}  // namespace lockstep::layers
