#pragma once

#include <string>
#include <string_view>

namespace lockstep::weights {

inline constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
inline constexpr std::string_view kHeadName = "lm_head.weight";

/// Without what FSDP, activation checkpointing, DDP, torch.compile and PEFT add, and as
/// transformers spells it in memory where Granite's files differ.
std::string canonical_name(std::string_view name);

/// Whether it is a buffer that follows from the config, which older checkpoints hold.
bool is_derived(std::string_view name);

}  // namespace lockstep::weights
