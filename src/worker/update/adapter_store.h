#pragma once

#include <map>
#include <memory>
#include <string>

#include "worker/step/model_runner.h"
#include "worker/update/adapter_layout.h"
#include "worker/update/weight_store.h"

namespace lockstep::worker {

/// One rank's LoRA adapters. Each has a WeightStore of its own, as if it were a small model. A new
/// version is written beside the old one, so a refused update loses nothing. The peers make the
/// same calls, and throw the same errors.
class AdapterStore {
 public:
  /// `room` is the bytes that the memory plan leaves for them.
  AdapterStore(Platform& platform, ModelRunner& runner, WeightStore& base,
               const WeightStore::Groups& groups, int64_t room)
      : platform_(platform), runner_(runner), base_(base), groups_(groups), room_(room) {}

  void put(const control::PutAdapter& request, const LocalCall& call);
  void remove(const std::string& name);
  std::map<std::string, LoadedAdapter> list() const;
  /// Of the base model's weights, and of all adapters.
  std::string digest();

  /// Until wake(), all of them wait in host memory, new ones too.
  void offload();
  void wake();

 private:
  using Modules = AdapterLayout::Modules;

  struct Adapter {
    std::unique_ptr<Region> memory;
    AdapterLayout layout;
    AdapterInfo info;
    int32_t id = 0;
    std::unique_ptr<WeightStore> store;
    std::shared_ptr<const AdapterOrigin> origin;
  };

  struct Given {
    std::vector<NamedTensor> matrices;
    std::vector<NamedTensor> base;
  };

  Given sort_out(std::span<const NamedTensor> tensors) const;
  std::unique_ptr<Adapter> prepare(const control::PutAdapter& request, const LocalCall& call,
                                   Given& given);
  void check_base(std::span<const NamedTensor> saved);
  void check_fit(int64_t bytes) const;
  void check_modules(const AdapterConfig& config, const Modules& modules) const;
  std::unique_ptr<Adapter> allocate(const AdapterConfig& config, const Modules& modules) const;
  void install();

  Platform& platform_;
  ModelRunner& runner_;
  WeightStore& base_;
  WeightStore::Groups groups_;
  int64_t room_;
  bool is_offloaded_ = false;
  std::map<std::string, std::unique_ptr<Adapter>> adapters_;
  std::map<std::string, int64_t> versions_;  // Of removed ones too.
  int32_t next_id_ = 0;
};

}  // namespace lockstep::worker
