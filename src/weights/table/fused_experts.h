#pragma once

#include <string>
#include <vector>

#include "lockstep/plugin/box.h"
#include "lockstep/weights.h"
#include "weights/table/names.h"

/// Most files name each expert's tensors, and so does the engine. transformers holds them fused, as
/// `experts.gate_up_proj` and `experts.down_proj`, whose first axis goes over the experts. Biases
/// have those names with `_bias`.
namespace lockstep::weights {

/// Such as "model.layers.1.mlp.experts.7.up_proj.weight", for the block "model.layers.1.mlp". They
/// are the matrices of the gate, up and down, and then their biases.
std::vector<std::string> expert_tensors(std::string_view block, int64_t expert, bool has_bias);

/// Such as "model.layers.1.mlp.experts", if the tensor is one of a routed expert.
std::optional<std::string_view> experts_module(std::string_view name);

/// A matrix or a bias of one expert, and where its outputs lie among that expert's in a fused
/// tensor.
struct ExpertTensor {
  std::string name;
  Shape shape;
  int64_t expert = 0;
  int64_t first_output = 0;
  int64_t output_step = 1;
};

/// A fused tensor.
class FusedExperts {
 public:
  /// Takes a canonical name.
  static bool is_fused(std::string_view name);

  /// Throws InvalidArgument for a shape that no such tensor has.
  FusedExperts(const NameRules& rules, std::string name, const Shape& shape);

  std::vector<ExpertTensor> tensors_of(int64_t expert) const;
  /// Those of all experts.
  std::vector<ExpertTensor> tensors() const;
  /// Whether an expert's entry is [inputs, outputs].
  bool is_transposed() const { return is_transposed_; }
  /// The shape that it would have with so many experts, if each of their tensors had `each`.
  Shape shape_for(int64_t experts, const Shape& each) const;
  /// What a box of it holds of one of its tensors, which may be nothing.
  NamedTensor cut_out(const ExpertTensor& tensor, Box box, TensorView values) const;

 private:
  Shape outputs_first(Shape axes) const;

  std::string name_;
  bool is_bias_;
  bool is_interleaved_;
  bool is_transposed_;
  int64_t joined_;  // 2 for the gate and up, and 1 for down.
  Shape shape_;     // With the outputs on axis 1.
};

/// The tensor itself, or a shard of each of its experts' tensors. Many of a shard's shards are
/// empty.
std::vector<NamedTensor> unfuse(const NameRules& rules, const NamedTensor& tensor);

}  // namespace lockstep::weights
