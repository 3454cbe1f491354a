#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::weights {

inline constexpr std::string_view kHeadName = "lm_head.weight";

/// Another ending of a tensor's name, and the one that the engine uses for it. A star in both
/// stands for one part of the name, such as an expert's number.
struct Rename {
  std::string_view from;
  std::string_view to;
};

/// How a tensor that fuses a layer's experts holds each one's matrices.
enum class ExpertLayout : uint8_t {
  kStacked,      ///< As [outputs, inputs], with all rows of the gate before those of up.
  kInterleaved,  ///< As [inputs, outputs], with the columns of the gate and of up in turn.
};

/// What a model family needs done with some of its tensors. Names alone decide, so that a digest of
/// a trainer's tensors needs no model.
struct NameRules {
  std::vector<Rename> renames;
  /// Endings of the matrices that no engine quantises, and of those that only an int8 one doesn't.
  std::vector<std::string_view> never_quantized;
  std::vector<std::string_view> never_int8;
  /// Endings of the tensors that are float32 in every engine.
  std::vector<std::string_view> always_float32;
  /// Whole names of the embedding, where that is not "model.embed_tokens.weight".
  std::vector<std::string_view> embeddings;
  /// Both layouts have the same names, so this alone is not shared among the families.
  ExpertLayout experts = ExpertLayout::kStacked;

  void add(const NameRules& other);
  /// The engine's name for a tensor: unwrapped, and then renamed.
  std::string canonical(std::string_view name) const;
};

/// The name without what FSDP, activation checkpointing, DDP, torch.compile, PEFT and TRL add, or
/// a model of which the text model is a part.
std::string unwrapped_name(std::string_view name);

/// An unwrapped name, and those that it has inside a larger model.
std::vector<std::string> spellings_of(const std::string& name);

/// Whether it has no bearing on the logits: a buffer that follows from the config, which older
/// checkpoints hold, the value head that a PPO trainer saves with its policy, or a part of a larger
/// model that text does not go through.
bool is_unused(std::string_view name);

struct LoraMatrix {
  std::string module;  ///< Unwrapped, such as "model.layers.0.mlp.up_proj".
  char letter = 'A';   ///< Or 'B'.

  std::string name() const { return module + ".lora_" + letter + ".weight"; }
};

/// For a name in a PEFT file or state dict; nothing for a tensor of the base model. Throws
/// InvalidArgument for the other tensors that PEFT's LoRA may have.
std::optional<LoraMatrix> lora_matrix(std::string_view name);

}  // namespace lockstep::weights
