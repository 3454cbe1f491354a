#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/plugin/platform.h"
#include "weights/copy_plan.h"

namespace lockstep::weights {

/// The parameters that one rank's layers have asked for, laid one after another in a buffer.
class WeightTable {
 public:
  WeightTable(const Platform& platform, Location start) : platform_(platform), start_(start) {}

  Weight declare(TensorPart part, Dtype dtype) {
    const Weight weight{start_ + bytes_, dtype, part.box.extent};
    bytes_ += platform_.weight_bytes(dtype, weight.shape);
    parameters_ += part.shape.numel();
    parts_.push_back(std::move(part));
    weights_.push_back(weight);
    return weight;
  }

  /// A checkpoint may hold the tensor `name` under `alias`, instead or as well.
  void tie(std::string alias, std::string name) { aliases_[std::move(alias)] = std::move(name); }

  const std::vector<TensorPart>& parts() const { return parts_; }
  const Weight& weight(size_t part) const { return weights_[part]; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  size_t bytes() const { return bytes_; }
  /// Of the whole model, not of this rank's share.
  int64_t parameters() const { return parameters_; }

 private:
  const Platform& platform_;
  Location start_;
  std::vector<TensorPart> parts_;
  std::vector<Weight> weights_;
  std::map<std::string, std::string> aliases_;
  size_t bytes_ = 0;
  int64_t parameters_ = 0;
};

}  // namespace lockstep::weights
