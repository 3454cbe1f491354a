#include "engine/align/requantizer.h"

#include "base/error.h"
#include "weights/table/fused_experts.h"

namespace lockstep::engine {
namespace {

size_t largest_coded_matrix(const Platform& platform, const RecordedModel& model) {
  size_t bytes = 0;
  for (const weights::TensorPart& tensor : model.table().tensors()) {
    const Weight weight{{}, model.compute(), tensor.shape, model.coding(tensor.name, tensor.shape)};
    if (weight.coding != Coding::kNone) bytes = std::max(bytes, platform.coded_bytes(weight));
  }
  return bytes;
}

}  // namespace

Requantizer::Requantizer(Platform& platform, const RecordedModel& model)
    : platform_(platform),
      model_(model),
      memory_(platform, MemoryTag::kWeights, largest_coded_matrix(platform, model)) {
  memory_.grow_to_capacity();
}

void Requantizer::run(const std::string& parameter, const TensorView& values,
                      const TensorView& output) {
  const weights::WeightTable& table = model_.table();
  if (output.shape != values.shape) fail<InvalidArgument>("the output has another shape");
  const std::vector<NamedTensor> given = weights::unfuse(table.rules(), {parameter, values});
  const std::vector<NamedTensor> wanted = weights::unfuse(table.rules(), {parameter, output});
  for (size_t i = 0; i < given.size(); ++i) {
    const std::string name = table.rules().canonical(given[i].name);
    const Shape& shape = given[i].values.shape;
    const Weight weight{memory_.start(), model_.compute(), shape, model_.coding(name, shape)};
    if (weight.coding == Coding::kNone || table.shape_of(name) != shape) {
      fail<InvalidArgument>("the model has no quantised matrix {} of the shape {}", name,
                            to_string(shape));
    }
    platform_.write_weight(weight, Box::whole(shape), given[i].values);
    platform_.read_weight(weight, Box::whole(shape), wanted[i].values);
  }
  platform_.synchronize();
}

}  // namespace lockstep::engine
