#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "worker/adapter_config.h"
#include "worker/model_runner.h"
#include "worker/weight_store.h"

namespace lockstep::worker {

/// One rank's LoRA adapters. Each is a small model to a WeightStore of its own, written beside the
/// version that it replaces, so a refusal loses nothing. The peers make the same calls, and throw
/// the same errors.
class AdapterStore {
 public:
  AdapterStore(Platform& platform, ModelRunner& runner, const WeightStore& base,
               const WeightStore::Groups& groups)
      : platform_(platform), runner_(runner), base_(base), groups_(groups) {}

  void put(const LocalCall& call);
  void remove(const std::string& name);
  std::map<std::string, LoadedAdapter> list() const;

 private:
  using Modules = std::set<std::string>;

  /// Its matrices' places, without their memory.
  struct Layout {
    weights::WeightTable table;
    std::map<std::string, op::Linear::Adapter> modules;
  };

  struct Adapter {
    std::unique_ptr<Region> memory;
    Layout layout;
    AdapterInfo info;
    int32_t id = 0;
  };

  std::vector<NamedTensor> select_matrices(std::span<const NamedTensor> tensors) const;
  std::unique_ptr<Adapter> prepare(const LocalCall& call, std::vector<NamedTensor>& matrices);
  void check_modules(const AdapterConfig& config, const Modules& modules) const;
  std::unique_ptr<Adapter> allocate(const AdapterConfig& config, const Modules& modules) const;
  Layout lay_out(const AdapterConfig& config, const Modules& modules, Location start) const;
  void install();

  Platform& platform_;
  ModelRunner& runner_;
  const WeightStore& base_;
  WeightStore::Groups groups_;
  std::map<std::string, std::unique_ptr<Adapter>> adapters_;
  std::map<std::string, int64_t> versions_;  // Of removed ones too.
  int32_t next_id_ = 0;
};

}  // namespace lockstep::worker
