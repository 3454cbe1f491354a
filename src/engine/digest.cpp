// The digest of a trainer's tensors, which needs no engine.

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/error.h"
#include "base/os/float_mode.h"
#include "base/os/plugins.h"
#include "engine/setup/platforms.h"
#include "lockstep/adapters.h"
#include "models/model.h"
#include "models/quantization.h"
#include "weights/table/fused_experts.h"
#include "weights/table/inspection.h"
#include "weights/table/names.h"
#include "worker/update/adapter_config.h"
#include "worker/update/weight_digest.h"

namespace lockstep {
namespace {

// Reads each tensor where it lies.
class Fingerprinter {
 public:
  uint64_t read(const std::string& name, const TensorView& values, Dtype stored, Coding coding) {
    const Shape origin = Shape::filled(values.ndim(), 0);
    const bool is_coded = coding != Coding::kNone;
    if (values.device.is_host()) {
      return is_coded ? weights::coded_fingerprint(values, stored, coding)
                      : weights::stored_fingerprint(values, origin, stored);
    }
    const std::string place = fmt::format("{} is on {}", name, to_string(values.device));
    if (values.device.type != Device::kCuda)
      fail<InvalidArgument>("a digest reads host memory and CUDA devices, but {}", place);
    if (stored == Dtype::kI8)
      fail<InvalidArgument>("a digest with int8 reads host memory, but {}", place);
    Platform& gpu = platform_of(values.device.index, place);
    if (is_coded) return weights::coded_fingerprint(values, stored, coding, &gpu);
    return weights::inspect_on(gpu, values, origin, stored, true).fingerprint;
  }

 private:
  Platform& platform_of(int device, const std::string& place) {
    if (const auto known = gpus_.find(device); known != gpus_.end()) return *known->second;
    if (!plugins::has_file(engine::kCudaPlatform))
      fail<InvalidArgument>("{}, but {}", place, engine::kNoCudaPlugin);
    gpus_[device] = engine::make_platform({.name = engine::kCudaPlatform, .device = device});
    return *gpus_[device];
  }

  std::map<int, std::unique_ptr<Platform>> gpus_;
};

// With no model to ask, the names have to tell. Only the interleaved layout comes with biases.
weights::ExpertLayout layout_of(std::span<const NamedTensor> tensors) {
  const bool has_bias = std::ranges::any_of(tensors, [](const NamedTensor& tensor) {
    return tensor.name.ends_with("_bias") &&
           weights::FusedExperts::is_fused(weights::unwrapped_name(tensor.name));
  });
  return has_bias ? weights::ExpertLayout::kInterleaved : weights::ExpertLayout::kStacked;
}

std::string digest_of(std::span<const NamedTensor> tensors, const weights::Precision& precision,
                      Fingerprinter& fingerprinter) {
  const weights::NameRules rules = models::name_rules(layout_of(tensors));
  weights::Digest sum;
  std::set<std::string> names;
  for (const NamedTensor& given : tensors) {
    if (weights::is_unused(given.name)) continue;
    for (const NamedTensor& tensor : weights::unfuse(rules, given)) {
      const auto [name, shape, box] = weights::describe(rules, tensor);
      if (box.extent != shape)
        fail<InvalidArgument>("a digest is of whole tensors, but {} is a shard", name);
      if (!names.insert(name).second) fail<InvalidArgument>("{} is listed twice", name);
      sum.add(name, shape,
              fingerprinter.read(name, tensor.values, precision.stored(rules, name, shape),
                                 precision.coding(rules, name, shape)));
    }
  }
  return std::move(sum).finish(rules, precision);
}

void add_adapter(const std::string& name, const AdapterTensors& adapter,
                 const weights::Precision& precision, Fingerprinter& fingerprinter,
                 worker::AdapterDigest& sum) {
  const worker::AdapterConfig config(adapter.config_json);
  std::vector<NamedTensor> matrices;
  std::map<std::string, float> scales;
  for (const NamedTensor& tensor : adapter.tensors) {
    const auto matrix = weights::lora_matrix(tensor.name);
    if (!matrix || weights::is_unused(tensor.name)) continue;
    matrices.push_back({matrix->name(), tensor.values, tensor.shard});
    scales[matrix->module] = config.scale(matrix->module);
  }
  sum.add(name, digest_of(matrices, precision.for_adapters(), fingerprinter), scales);
}

std::string digest_of_all(std::span<const NamedTensor> tensors,
                          const std::map<std::string, AdapterTensors>& adapters,
                          const weights::Precision& precision) {
  const DefaultFloatMode float_mode;
  Fingerprinter fingerprinter;
  worker::AdapterDigest sum;
  for (const auto& [name, adapter] : adapters)
    add_adapter(name, adapter, precision, fingerprinter, sum);
  std::vector<NamedTensor> base;
  std::ranges::copy_if(tensors, std::back_inserter(base), [&](const NamedTensor& tensor) {
    return adapters.empty() || !weights::lora_matrix(tensor.name);
  });
  return sum.after(digest_of(base, precision, fingerprinter));
}

}  // namespace

std::string digest(std::span<const NamedTensor> tensors,
                   const std::map<std::string, AdapterTensors>& adapters, std::string_view dtype,
                   Quantization quantization, std::string_view quantization_config) {
  const Json config =
      Json::Object{{"quantization_config",
                    quantization_config.empty() ? Json() : Json::parse(quantization_config)}};
  const weights::Precision precision(dtype, quantization,
                                     models::read_quantization(models::Config(config)));
  // A platform may change its thread's current device, and this thread is a trainer's.
  return std::async(std::launch::async, digest_of_all, tensors, adapters, precision).get();
}

std::string digest(std::span<const NamedTensor> tensors, std::string_view dtype,
                   Quantization quantization, std::string_view quantization_config) {
  return digest(tensors, std::map<std::string, AdapterTensors>(), dtype, quantization,
                quantization_config);
}

}  // namespace lockstep
