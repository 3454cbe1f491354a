#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::weights {

inline constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
inline constexpr std::string_view kVisionModelEmbeddingName =
    "model.text_model.embed_tokens.weight";
inline constexpr std::string_view kHeadName = "lm_head.weight";

/// Without what FSDP, activation checkpointing, DDP, torch.compile and PEFT add, and as
/// transformers spells it in memory where Granite's files differ.
std::string canonical_name(std::string_view name);

/// Whether it is a buffer that follows from the config, which older checkpoints hold.
bool is_derived(std::string_view name);

struct LoraMatrix {
  std::string module;  ///< Canonical, such as "model.layers.0.mlp.up_proj".
  char letter = 'A';   ///< Or 'B'.

  std::string name() const { return module + ".lora_" + letter + ".weight"; }
};

/// For a name in a PEFT file or state dict; nothing for a tensor of the base model. Throws
/// InvalidArgument for the other tensors that PEFT's LoRA may have.
std::optional<LoraMatrix> lora_matrix(std::string_view name);

}  // namespace lockstep::weights
