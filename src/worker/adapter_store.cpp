#include "worker/adapter_store.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "weights/inspection.h"
#include "weights/names.h"
#include "worker/agreement.h"

namespace lockstep::worker {
namespace {

using Matrices = std::map<std::string, op::Linear::Adapter>;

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

// What the configs come to. Their texts may differ, as Python lists a set in any order.
std::string summarize(const Matrices& modules) {
  Hash128 hash;
  for (const auto& [module, lora] : modules)
    hash = hash_bytes(fmt::format("{} {} {}", module, lora.a.shape[0], lora.scale), hash);
  return fmt::format("{} modules (ranks and scales {:x})", modules.size(), hash.low);
}

}  // namespace

void AdapterStore::put(const LocalCall& call) {
  std::vector<NamedTensor> matrices;
  std::unique_ptr<Adapter> adapter;
  run_together(groups_.peers, [&] { adapter = prepare(call, matrices); });
  require_same(groups_.peers, summarize(adapter->layout.modules), "got different adapters");

  WeightStore store(platform_, *adapter->memory, adapter->layout.table, groups_, [] {});
  store.discard();
  store.put({.tensors = matrices, .shard_holders = call.shard_holders}, /*commits=*/true);
  if (const std::string missing = store.ledger().describe_missing(); !missing.empty())
    fail<InvalidArgument>("it lacks {}", missing);

  const Control& control = call.control;
  adapter->info.name = control.adapter;
  adapter->info.source = control.source;
  adapter->info.folder = control.folder;
  adapter->info.version = ++versions_[control.adapter];
  adapter->id = next_id_++;
  // The old version lives until no program refers to it.
  std::swap(adapters_[control.adapter], adapter);
  install();
}

// Among the shard holders, as WeightStore::put() is, so that a refusal reaches their engines too.
std::unique_ptr<AdapterStore::Adapter> AdapterStore::prepare(const LocalCall& call,
                                                             std::vector<NamedTensor>& matrices) {
  comm::Group& holders = call.shard_holders != nullptr ? *call.shard_holders : groups_.peers;
  std::optional<AdapterConfig> config;
  run_together(holders, [&] {
    if (call.control.adapter.empty()) fail<InvalidArgument>("the name is empty");
    config.emplace(call.control.config_json);
    matrices = select_matrices(call.tensors);
  });
  const Modules modules = gather_modules(holders, matrices);
  std::unique_ptr<Adapter> adapter;
  run_together(holders, [&] {
    check_modules(*config, modules);
    adapter = allocate(*config, modules);
  });
  require_same(holders, summarize(adapter->layout.modules), "got different adapters");
  return adapter;
}

// A PEFT model's state dict has the base model's tensors too.
std::vector<NamedTensor> AdapterStore::select_matrices(std::span<const NamedTensor> tensors) const {
  std::vector<NamedTensor> matrices;
  for (const NamedTensor& tensor : tensors) {
    if (const auto matrix = weights::lora_matrix(tensor.name)) {
      matrices.push_back({matrix->name(), tensor.values, tensor.shard});
    } else if (!runner_.weight_table().ignores(tensor.name)) {
      base_.ledger().check_part(weights::describe(tensor));
    }
  }
  return matrices;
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
  for (const auto& [module, site] : sites) {
    if (config.targets(module) == true && !modules.contains(module))
      fail<InvalidArgument>("its config targets {}, but it has no matrices for that", module);
  }
}

std::unique_ptr<AdapterStore::Adapter> AdapterStore::allocate(const AdapterConfig& config,
                                                              const Modules& modules) const {
  const size_t bytes = lay_out(config, modules, {}).table.bytes();
  if (const size_t available = platform_.available_memory(); bytes > available) {
    fail<ModelError>("it does not fit in memory: a rank needs {} MiB, but has {} MiB available",
                     bytes >> 20, available >> 20);
  }
  auto memory = std::make_unique<Region>(platform_, MemoryTag::kWeights, bytes);
  Layout layout = lay_out(config, modules, memory->start());
  AdapterInfo info{.parameters = layout.table.parameters()};
  for (const std::string& module : modules)
    info.max_rank = std::max(info.max_rank, config.rank(module));
  return std::make_unique<Adapter>(Adapter{std::move(memory), std::move(layout), info});
}

AdapterStore::Layout AdapterStore::lay_out(const AdapterConfig& config, const Modules& modules,
                                           Location start) const {
  weights::Precision precision = runner_.weight_table().precision();
  precision.is_int8 = false;
  Layout layout{{platform_, precision, start}};
  for (const std::string& module : modules) {
    layout.modules[module] = runner_.lora_sites().at(module).declare(
        layout.table, module, config.rank(module), config.scale(module));
  }
  return layout;
}

void AdapterStore::remove(const std::string& name) {
  const auto removed = adapters_.extract(name);
  if (!removed) throw InvalidArgument(describe_unknown_adapter(name, list()));
  install();
}

void AdapterStore::install() {
  layers::LoraSites& sites = runner_.lora_sites();
  for (auto& [module, site] : sites) site.adapters.clear();
  for (const auto& [name, adapter] : adapters_) {
    for (const auto& [module, lora] : adapter->layout.modules)
      sites.at(module).adapters.emplace_back(lora).id = adapter->id;
  }
  do_or_fail_job("compile the adapters", [&] { runner_.recompile(); });
}

std::map<std::string, LoadedAdapter> AdapterStore::list() const {
  std::map<std::string, LoadedAdapter> loaded;
  for (const auto& [name, adapter] : adapters_) loaded[name] = {adapter->id, adapter->info};
  return loaded;
}

}  // namespace lockstep::worker
