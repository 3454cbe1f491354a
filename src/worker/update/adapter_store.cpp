#include "worker/update/adapter_store.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "weights/table/inspection.h"
#include "weights/table/names.h"
#include "worker/peers/agreement.h"
#include "worker/update/weight_digest.h"

namespace lockstep::worker {
namespace {

using Matrices = decltype(AdapterLayout::modules);

std::set<std::string> gather_modules(comm::Group& holders, std::span<const NamedTensor> matrices) {
  std::vector<std::string> own;
  own.reserve(matrices.size());
  for (const NamedTensor& matrix : matrices)
    own.push_back(weights::lora_matrix(matrix.name)->module);
  std::set<std::string> all;
  for (const std::vector<std::string>& some : all_gather_value(holders, own))
    all.insert(some.begin(), some.end());
  return all;
}

// The ranks compare this and not their configs' texts, in which Python lists a set in any order.
std::string summarize(const Matrices& modules) {
  Hash128 hash;
  for (const auto& [module, lora] : modules)
    hash = hash_bytes(fmt::format("{} {} {}", module, lora[0].a.shape[0], lora[0].scale), hash);
  return fmt::format("{} modules (ranks and scales {:x})", modules.size(), hash.low);
}

}  // namespace

void AdapterStore::put(const control::PutAdapter& request, const LocalCall& call) {
  Given given;
  std::unique_ptr<Adapter> adapter;
  run_together(groups_.peers, [&] { adapter = prepare(request, call, given); });
  require_same(groups_.peers, summarize(adapter->layout.modules), "got different adapters");
  // A trainer's state dict holds the frozen model, which reaches us by weight updates.
  if (request.folder.empty()) given.base.clear();
  check_base(given.base);

  adapter->store = std::make_unique<WeightStore>(platform_, *adapter->memory, adapter->layout.table,
                                                 groups_, [] {});
  WeightStore& store = *adapter->store;
  store.discard();
  store.put({.tensors = given.matrices, .shard_holders = call.shard_holders}, /*commits=*/true);
  if (const std::string missing = store.ledger().describe_missing(); !missing.empty())
    fail<InvalidArgument>("it lacks {}", missing);

  adapter->info.name = request.name;
  adapter->info.source = request.source;
  adapter->info.folder = request.folder;
  adapter->info.version = ++versions_[request.name];
  adapter->id = next_id_++;
  if (call.origin) adapter->info.files = call.origin->files;
  // If a trainer's tensors replace an adapter from a folder, keep that folder's chat template and
  // EOS token, which they were trained with.
  const auto old = adapters_.find(request.name);
  adapter->origin = call.origin || old == adapters_.end() ? call.origin : old->second->origin;
  // The old version lives until no program refers to it.
  std::swap(adapters_[request.name], adapter);
  install();
  if (is_offloaded_) do_or_fail_job("sleep", [&] { offload(); });
}

// Among the shard holders, as WeightStore::put() is, so that a refusal reaches their engines too.
std::unique_ptr<AdapterStore::Adapter> AdapterStore::prepare(const control::PutAdapter& request,
                                                             const LocalCall& call, Given& given) {
  comm::Group& holders = call.shard_holders != nullptr ? *call.shard_holders : groups_.peers;
  std::optional<AdapterConfig> config;
  run_together(holders, [&] {
    if (request.name.empty()) fail<InvalidArgument>("the name is empty");
    config.emplace(request.config_json);
    given = sort_out(call.tensors);
  });
  const Modules modules = gather_modules(holders, given.matrices);
  std::unique_ptr<Adapter> adapter;
  run_together(holders, [&] {
    check_modules(*config, modules);
    adapter = allocate(*config, modules);
  });
  require_same(holders, summarize(adapter->layout.modules), "got different adapters");
  return adapter;
}

AdapterStore::Given AdapterStore::sort_out(std::span<const NamedTensor> tensors) const {
  Given given;
  for (const NamedTensor& tensor : tensors) {
    if (weights::is_unused(tensor.name)) continue;
    if (const auto matrix = weights::lora_matrix(tensor.name)) {
      given.matrices.push_back({matrix->name(), tensor.values, tensor.shard});
    } else if (!runner_.weight_table().ignores(tensor.name)) {
      const weights::NameRules& rules = runner_.weight_table().rules();
      base_.ledger().check_part(weights::describe(rules, tensor), rules);
      given.base.push_back(tensor);
    }
  }
  return given;
}

// PEFT saves an adapted head's own matrix, and on request the embeddings, and loads them over the
// model's. We share the model among all adapters, so that must change nothing.
void AdapterStore::check_base(std::span<const NamedTensor> saved) {
  run_together(groups_.peers, [&] {
    const std::optional<std::string> changed = base_.find_changed(saved);
    if (!changed) return;
    fail<InvalidArgument>(
        "its file holds another {} than the model's; merge the adapter with PEFT's "
        "merge_and_unload(), and serve that model",
        *changed);
  });
}

// PEFT would drop a matrix that its config doesn't target, and make up one that is missing.
void AdapterStore::check_modules(const AdapterConfig& config, const Modules& modules) const {
  if (modules.empty()) fail<InvalidArgument>("it has no lora_A and no lora_B");
  const layers::LoraSites& sites = runner_.lora_sites();
  for (const std::string& module : modules) {
    if (!sites.contains(module)) {
      fail<InvalidArgument>(
          "the model has no linear layer {} that takes an adapter; routers, routed experts, "
          "kv_b_proj and convolutions take none",
          module);
    }
    if (config.targets(module) == false)
      fail<InvalidArgument>("it has matrices for {}, which its config does not target", module);
  }
  if (std::ranges::all_of(modules, [&](const auto& module) { return config.scale(module) == 0; }))
    fail<InvalidArgument>(
        "lora_alpha is 0, so it would do nothing; set the one it was trained with");
  for (const auto& [module, site] : sites) {
    if (config.targets(module) == true && !modules.contains(module))
      fail<InvalidArgument>("its config targets {}, but it has no matrices for that", module);
  }
}

// A platform may take the KV cache's memory only as the cache fills. So memory that is free now may
// be needed later, and the adapter must also fit in the planned room.
void AdapterStore::check_fit(int64_t bytes) const {
  int64_t left = room_;
  for (const auto& [name, adapter] : adapters_) left -= adapter->layout.table.bytes();
  left = std::clamp<int64_t>(left, 0, platform_.available_memory());
  if (bytes <= left) return;
  fail<ModelError>(
      "it does not fit in memory: a rank needs {} MiB, but has {} MiB left beside the model, the "
      "KV cache and the other adapters; remove some, or lower kv_cache_tokens",
      bytes >> 20, left >> 20);
}

std::unique_ptr<AdapterStore::Adapter> AdapterStore::allocate(const AdapterConfig& config,
                                                              const Modules& modules) const {
  const auto lay_out = [&](Location start) {
    return AdapterLayout(config, modules, runner_.lora_sites(), platform_,
                         runner_.weight_table().precision(), start);
  };
  const size_t bytes = lay_out({}).table.bytes();
  check_fit(static_cast<int64_t>(bytes));
  auto memory = std::make_unique<Region>(platform_, MemoryTag::kWeights, bytes);
  AdapterLayout layout = lay_out(memory->start());
  AdapterInfo info{.parameters = layout.table.parameters()};
  for (const std::string& module : modules)
    info.max_rank = std::max(info.max_rank, config.rank(module));
  return std::make_unique<Adapter>(Adapter{std::move(memory), std::move(layout), info});
}

void AdapterStore::remove(const std::string& name) {
  const auto removed = adapters_.extract(name);
  if (!removed) throw InvalidArgument(describe_unknown_adapter(name, list()));
  install();
}

void AdapterStore::install() {
  layers::LoraSites& sites = runner_.lora_sites();
  for (auto& [module, site] : sites) {
    for (layers::LoraSite::Part& part : site.parts) part.adapters.clear();
  }
  for (const auto& [name, adapter] : adapters_) {
    for (const auto& [module, lora] : adapter->layout.modules) {
      for (size_t part = 0; part < lora.size(); ++part)
        sites.at(module).parts[part].adapters.emplace_back(lora[part]).id = adapter->id;
    }
  }
  do_or_fail_job("compile the adapters", [&] { runner_.recompile(); });
}

std::map<std::string, LoadedAdapter> AdapterStore::list() const {
  std::map<std::string, LoadedAdapter> loaded;
  for (const auto& [name, adapter] : adapters_)
    loaded[name] = {adapter->id, adapter->info, adapter->origin};
  return loaded;
}

std::string AdapterStore::digest() {
  const std::string weights = base_.digest();
  AdapterDigest sum;
  for (const auto& [name, adapter] : adapters_) {
    std::map<std::string, float> scales;
    for (const auto& [module, lora] : adapter->layout.modules) scales[module] = lora[0].scale;
    sum.add(name, adapter->store->digest(), scales);
  }
  return sum.after(weights);
}

void AdapterStore::offload() {
  for (const auto& [name, adapter] : adapters_) adapter->store->offload();
  is_offloaded_ = true;
}

void AdapterStore::wake() {
  for (const auto& [name, adapter] : adapters_) adapter->store->wake();
  is_offloaded_ = false;
}

}  // namespace lockstep::worker
