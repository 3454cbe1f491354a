#pragma once

#include <map>
#include <string>
#include <vector>

#include "layers/context.h"
#include "lockstep/model_ops.h"
#include "models/common/model_spec.h"

namespace lockstep::engine {

/// A model's program on a single rank, cut into the ops of ModelOps. It takes no platform memory.
class RecordedModel {
 public:
  RecordedModel(const ModelOps::Options& options, const Platform& platform);

  const std::vector<ModelOps::Op>& ops() const { return ops_; }
  /// The program's ops that one of ops() stands for.
  const std::vector<Op>& recorded(size_t op) const { return recorded_[op]; }
  const ValueType& type(Value value) const { return program_.type(value); }
  Dtype compute() const { return context_.table().precision().compute; }
  /// Its weights are plain, since they give the bits of coded ones that have the same values.
  const weights::WeightTable& table() const { return context_.table(); }
  /// Of a tensor in an engine.
  Coding coding(std::string_view name, const Shape& shape) const {
    return precision_.coding(table().rules(), name, shape);
  }

  /// Throws InvalidArgument for a sequence that an engine with these ops would refuse.
  void check_length(int length) const;

  /// What to write to each of an op's weights, in the order of OpParts::weights.
  std::vector<TensorView> weight_values(size_t op, std::span<const TensorView> parameters) const;

 private:
  Value record();
  void index_parameters(const std::map<std::string, Shape>& parameters);
  void describe(std::vector<Op> recorded, bool is_in_head);

  models::ModelSpec spec_;
  std::optional<int> longest_;  // Past it, an engine would have other angles.
  weights::Precision precision_;
  layers::Context context_;
  Program program_;
  std::vector<ModelOps::Op> ops_;
  std::vector<std::vector<Op>> recorded_;
  std::vector<std::vector<size_t>> parts_;      // Of the weight table, for each op.
  std::map<size_t, size_t> part_at_;            // By its weight's offset.
  std::map<std::string, std::string> holders_;  // The trainer's parameter for each of our tensors.
  std::map<Value, size_t> producers_;
};

}  // namespace lockstep::engine
