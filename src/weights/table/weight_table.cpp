#include "weights/table/weight_table.h"

#include <algorithm>

#include "base/range.h"

namespace lockstep::weights {

Weight WeightTable::declare(TensorPart part, Layout layout) {
  Weight weight{start_ + bytes_, stored_dtype(part.name, part.shape), part.box.extent};
  if (part.shape.ndim() > 2) weight.shape = {weight.shape[0], part.shape.numel() / part.shape[0]};
  codings_.push_back(coding(part.name, part.shape));
  if (layout == Layout::kTransposed) {
    std::swap(weight.shape[0], weight.shape[1]);
  } else {
    weight.coding = codings_.back();
    weight.lead_rows = static_cast<int>(part.box.offset[0] % block_rows(weight.coding));
  }
  bytes_ += weight.coding == Coding::kNone ? platform_.weight_bytes(weight.dtype, weight.shape)
                                           : platform_.coded_bytes(weight);
  shapes_.emplace(part.name, part.shape);
  parts_.push_back(std::move(part));
  weights_.push_back(weight);
  layouts_.push_back(layout);
  return weight;
}

Box WeightTable::cover(size_t part) const {
  const auto& [name, shape, box] = parts_[part];
  if (box.numel() == 0) return box;
  const int64_t height = block_rows(codings_[part]);
  const int64_t begin = box.offset[0] / height * height;
  const int64_t end = std::min(round_up(box.offset[0] + box.extent[0], height), shape[0]);
  return box.narrow(0, begin - box.offset[0], end - begin);
}

std::vector<TensorPart> WeightTable::covers() const {
  std::vector<TensorPart> covers = parts_;
  for (size_t part = 0; part < covers.size(); ++part) covers[part].box = cover(part);
  return covers;
}

Shape WeightTable::shape_of(const std::string& name) const {
  const auto found = shapes_.find(name);
  return found != shapes_.end() ? found->second : Shape();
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
