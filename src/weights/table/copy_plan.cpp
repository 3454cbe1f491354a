#include "weights/table/copy_plan.h"

#include <map>

#include "base/error.h"

namespace lockstep::weights {
namespace {

// Copies what the offered box has of the missing ones, and returns what is missing then.
std::vector<Box> take_from(const Copy& offered, const std::vector<Box>& missing, CopyPlan& plan) {
  std::vector<Box> rest;
  for (const Box& box : missing) {
    if (const std::optional<Box> common = intersect(box, offered.box)) {
      plan.copies.push_back({offered.need, offered.offer, *common});
      subtract(box, *common, rest);
    } else {
      rest.push_back(box);
    }
  }
  return rest;
}

}  // namespace

void subtract(Box box, const Box& hole, std::vector<Box>& pieces) {
  for (int axis = 0; axis < box.extent.ndim(); ++axis) {
    const int64_t before = hole.offset[axis] - box.offset[axis];
    const int64_t past = before + hole.extent[axis];
    if (before > 0) pieces.push_back(box.narrow(axis, 0, before));
    if (past < box.extent[axis]) pieces.push_back(box.narrow(axis, past, box.extent[axis] - past));
    box = box.narrow(axis, before, hole.extent[axis]);
  }
}

CopyPlan plan_copies(std::span<const TensorPart> needs, std::span<const TensorPart> offers) {
  std::multimap<std::string_view, size_t> needs_by_name;
  std::vector<std::vector<Box>> missing(needs.size());
  for (size_t need = 0; need < needs.size(); ++need) {
    needs_by_name.emplace(needs[need].name, need);
    if (needs[need].box.numel() > 0) missing[need] = {needs[need].box};
  }

  CopyPlan plan;
  for (size_t offer = 0; offer < offers.size(); ++offer) {
    const auto& [name, shape, box] = offers[offer];
    const auto [first, last] = needs_by_name.equal_range(name);
    if (first == last)
      fail<ModelError>("the model that the config describes has no tensor {}", name);
    for (auto entry = first; entry != last; ++entry) {
      const size_t need = entry->second;
      if (shape != needs[need].shape) {
        fail<ModelError>("{} has the shape {}, but the config implies {}", name, to_string(shape),
                         to_string(needs[need].shape));
      }
      missing[need] = take_from({need, offer, box}, missing[need], plan);
    }
  }
  for (size_t need = 0; need < needs.size(); ++need) {
    if (!missing[need].empty()) plan.incomplete.push_back(need);
  }
  return plan;
}

}  // namespace lockstep::weights
