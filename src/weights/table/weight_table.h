#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/plugin/platform.h"
#include "weights/table/copy_plan.h"
#include "weights/table/precision.h"

namespace lockstep::weights {

/// The parameters that one rank's layers have asked for, laid one after another in a buffer. Every
/// tensor of the model has at least one part, which may be empty.
class WeightTable {
 public:
  /// How a part of a matrix lies in its Weight. A transposed part is held dequantised.
  enum class Layout : uint8_t { kAsStored, kTransposed };

  WeightTable(const Platform& platform, const Precision& precision, Location start,
              NameRules rules = {})
      : platform_(platform), precision_(precision), rules_(std::move(rules)), start_(start) {}

  /// A convolution's kernel becomes a matrix with a row for each output, and is cut by those alone.
  Weight declare(TensorPart part, Layout layout = Layout::kAsStored);
  /// From now on the part's memory stands for the same box of another tensor of that shape.
  void reassign(size_t part, std::string name) { parts_[part].name = std::move(name); }

  /// A checkpoint may hold the tensor `name` under `alias`, instead or as well.
  void tie(std::string alias, std::string name) { aliases_[std::move(alias)] = std::move(name); }
  /// Checkpoints and updates may hold tensors with this prefix, which the engine has no use for.
  void ignore(std::string prefix) { ignored_.push_back(std::move(prefix)); }
  bool ignores(std::string_view name) const;
  /// The tensors with this prefix only make drafts, so the engine can serve without them.
  void set_draft_prefix(std::string prefix) { draft_prefix_ = std::move(prefix); }

  const std::vector<TensorPart>& parts() const { return parts_; }
  const Weight& weight(size_t part) const { return weights_[part]; }
  Layout layout(size_t part) const { return layouts_[part]; }
  /// What a part's values depend on: the part, and the rest of the blocks that it lies in.
  Box cover(size_t part) const;
  /// The parts, each with its cover for a box.
  std::vector<TensorPart> covers() const;
  /// Of a part's tensor, even if the part is held dequantised.
  Coding coding(size_t part) const { return codings_[part]; }
  Coding coding(std::string_view name, const Shape& shape) const {
    return precision_.coding(rules_, name, shape);
  }
  /// Of a tensor of the model, or no shape.
  Shape shape_of(const std::string& name) const;
  /// Each tensor of the model once, whole, in the same order on every rank.
  std::vector<TensorPart> tensors() const;
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  const std::string& draft_prefix() const { return draft_prefix_; }
  const Precision& precision() const { return precision_; }
  const NameRules& rules() const { return rules_; }
  Dtype stored_dtype(std::string_view name, const Shape& shape) const {
    return precision_.stored(rules_, name, shape);
  }
  /// What a tensor's values are rounded to first.
  Dtype rounded_dtype(std::string_view name, const Shape& shape) const {
    return coding(name, shape) != Coding::kNone ? Dtype::kBF16 : stored_dtype(name, shape);
  }
  size_t bytes() const { return bytes_; }
  /// Of the whole model, not of this rank's share.
  int64_t parameters() const;

 private:
  const Platform& platform_;
  Precision precision_;
  NameRules rules_;
  Location start_;
  std::vector<TensorPart> parts_;
  std::vector<Weight> weights_;
  std::vector<Layout> layouts_;
  std::vector<Coding> codings_;
  std::map<std::string, Shape> shapes_;
  std::map<std::string, std::string> aliases_;
  std::vector<std::string> ignored_;
  std::string draft_prefix_;
  size_t bytes_ = 0;
};

}  // namespace lockstep::weights
