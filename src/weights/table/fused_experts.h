#pragma once

#include <string>
#include <vector>

#include "lockstep/weights.h"
#include "weights/table/names.h"

/// Files name each expert's matrices, and so does the engine. transformers holds them fused, as
/// `experts.gate_up_proj` [experts, gate rows + up rows, hidden] and `experts.down_proj`.
namespace lockstep::weights {

inline constexpr std::string_view kExpertMatrices[] = {"gate_proj", "up_proj", "down_proj"};

/// Such as "model.layers.1.mlp.experts.7.up_proj.weight", for the block "model.layers.1.mlp".
std::string expert_name(std::string_view block, int64_t expert, std::string_view matrix);

/// Rows of one entry of a fused tensor's first axis.
struct ExpertMatrix {
  std::string name;
  Shape shape;
  int64_t expert = 0;
  int64_t first_row = 0;
};

/// Takes a canonical name.
bool is_fused(std::string_view name);
/// The matrices that one expert has in a fused tensor. Throws InvalidArgument for a shape that no
/// such tensor has.
std::vector<ExpertMatrix> matrices_of(std::string_view name, const Shape& shape, int64_t expert);
/// Those of all experts.
std::vector<ExpertMatrix> matrices_of(std::string_view name, const Shape& shape);

/// The tensor itself, or a shard of each of its matrices. Many of a shard's shards are empty.
std::vector<NamedTensor> unfuse(const NameRules& rules, const NamedTensor& tensor);

}  // namespace lockstep::weights
