#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::weights {

inline constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
inline constexpr std::string_view kVisionModelEmbeddingName =
    "model.text_model.embed_tokens.weight";
inline constexpr std::string_view kHeadName = "lm_head.weight";

/// Without what FSDP, activation checkpointing, DDP, torch.compile, PEFT and TRL add, and as
/// transformers spells it in memory where Granite's files differ.
std::string canonical_name(std::string_view name);

/// Whether it has no bearing on the logits: a buffer that follows from the config, which older
/// checkpoints hold, or the value head that a PPO trainer saves with its policy.
bool is_unused(std::string_view name);

struct LoraMatrix {
  std::string module;  ///< Canonical, such as "model.layers.0.mlp.up_proj".
  char letter = 'A';   ///< Or 'B'.

  std::string name() const { return module + ".lora_" + letter + ".weight"; }
};

/// For a name in a PEFT file or state dict; nothing for a tensor of the base model. Throws
/// InvalidArgument for the other tensors that PEFT's LoRA may have.
std::optional<LoraMatrix> lora_matrix(std::string_view name);

}  // namespace lockstep::weights
