#include "weights/table/weight_table.h"

#include <algorithm>

namespace lockstep::weights {

Weight WeightTable::declare(TensorPart part, Layout layout) {
  Weight weight{start_ + bytes_, stored_dtype(part.name, part.shape), part.box.extent};
  if (part.shape.ndim() > 2) weight.shape = {weight.shape[0], part.shape.numel() / part.shape[0]};
  if (layout == Layout::kTransposed) std::swap(weight.shape[0], weight.shape[1]);
  bytes_ += platform_.weight_bytes(weight.dtype, weight.shape);
  shapes_.emplace(part.name, part.shape);
  parts_.push_back(std::move(part));
  weights_.push_back(weight);
  layouts_.push_back(layout);
  return weight;
}

bool WeightTable::ignores(std::string_view name) const {
  const std::string canonical = rules_.canonical(name);
  return is_unused(name) || std::ranges::any_of(ignored_, [&](const std::string& prefix) {
           return canonical.starts_with(prefix);
         });
}

std::vector<TensorPart> WeightTable::tensors() const {
  std::vector<TensorPart> tensors;
  tensors.reserve(shapes_.size());
  for (const auto& [name, shape] : shapes_) tensors.push_back({name, shape, Box::whole(shape)});
  return tensors;
}

int64_t WeightTable::parameters() const {
  int64_t count = 0;
  for (const auto& [name, shape] : shapes_) count += shape.numel();
  return count;
}

}  // namespace lockstep::weights
