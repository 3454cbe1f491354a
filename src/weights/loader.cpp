#include "weights/loader.h"

#include "base/error.h"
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
