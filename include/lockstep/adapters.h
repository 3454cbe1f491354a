#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "lockstep/weights.h"

namespace lockstep {

/// A LoRA adapter as a trainer holds it. See docs/reference/lora.md.
struct AdapterTensors {
  std::string config_json;  ///< What PEFT saves as adapter_config.json.
  /// Every lora_A and lora_B, named as PEFT saves them or as the model's state dict does.
  std::span<const NamedTensor> tensors;
};

/// What Engine::weights_digest() returns once an engine holds these tensors and adapters, all
/// whole. LoRA matrices among `tensors` don't count, so a PEFT model's state dict can serve as
/// both.
LOCKSTEP_API std::string digest(std::span<const NamedTensor> tensors,
                                const std::map<std::string, AdapterTensors>& adapters,
                                std::string_view dtype = "bfloat16",
                                Quantization quantization = Quantization::kNone,
                                std::string_view quantization_config = "");

struct AdapterInfo {
  std::string name;
  int64_t version = 0;  ///< Counts the times that this name was loaded, across removals too.
  std::string source;   ///< What load_adapter() was given; empty for a trainer's tensors.
  std::string folder;   ///< Where that was read, also for a hub name.
  int64_t max_rank = 0;
  int64_t parameters = 0;
  std::set<std::string> files;  ///< Those in `folder` that its outputs depend on.

  bool operator==(const AdapterInfo&) const = default;
};

}  // namespace lockstep
