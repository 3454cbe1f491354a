#include "weights/loader.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/range.h"
#include "weights/inspection.h"

namespace lockstep::weights {

std::vector<Box> cut_into_slabs(const Box& box) {
  constexpr int64_t kElements = 1 << 18;
  constexpr int64_t kRowMultiple = 64;  // Whole tiles, for two threads at least.
  std::vector<Box> slabs;
  if (box.numel() == 0) return slabs;
  const int64_t rows = box.extent[0];
  const int64_t step = round_up(ceil_div(kElements, box.numel() / rows), kRowMultiple);
  for (int64_t row = 0; row < rows; row += step)
    slabs.push_back(box.narrow(0, row, std::min(step, rows - row)));
  return slabs;
}

uint64_t sample_fingerprint(const WeightTable& table, WeightSource& source) {
  const std::vector<TensorPart> tensors = table.tensors();
  uint64_t sum = 0;
  for (const Copy& copy : plan_copies(tensors, source.offers()).copies) {
    const auto& [name, shape, box] = tensors[copy.need];
    const Dtype dtype = table.precision().stored(name, shape);
    const int64_t rows = shape.ndim() == 1 ? shape[0] : 1;  // A vector is read whole.
    for (const int64_t first : {int64_t{0}, shape[0] - rows}) {
      const TensorView values = source.read_rows(copy.offer, first, rows);
      const Shape offset = box.narrow(0, first, rows).offset;
      sum += hash_combine(copy.need, inspect(values, offset, dtype, true).fingerprint);
    }
  }
  return sum;
}

void read_weights(const WeightTable& table, WeightSource& source, const SlabConsumer& consume) {
  const CopyPlan plan = plan_copies(table.parts(), source.offers());
  if (!plan.incomplete.empty()) {
    const size_t others = plan.incomplete.size() - 1;
    fail<ModelError>("the checkpoint lacks {}{}", table.parts()[plan.incomplete.front()].name,
                     others > 0 ? fmt::format(" and {} more of the model's tensors", others) : "");
  }

  for (const Copy& copy : plan.copies) {
    const TensorPart& need = table.parts()[copy.need];
    const Weight& weight = table.weight(copy.need);
    for (const Box& box : cut_into_slabs(copy.box)) {
      const TensorView rows = source.read_rows(copy.offer, box.offset[0], box.extent[0]);
      const Box rows_box = Box::whole(need.shape).narrow(0, box.offset[0], box.extent[0]);
      const TensorView values = slice(rows, box.relative_to(rows_box));
      if (!inspect(values, box.offset, weight.dtype, false).is_finite) {
        fail<ModelError>("{} holds NaN or infinity", need.name);
      }
      consume(copy.need, box, values);
    }
  }
}

}  // namespace lockstep::weights
