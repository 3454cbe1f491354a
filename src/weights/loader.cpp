#include "weights/loader.h"

#include "base/error.h"
#include "base/range.h"

namespace lockstep::weights {

int64_t rows_per_read(const Shape& shape) {
  // Few enough to be packed from the cache, and whole tiles for two threads at least.
  constexpr int64_t kElements = 1 << 18;
  constexpr int64_t kRowMultiple = 64;
  return round_up(ceil_div(kElements, shape.numel() / shape[0]), kRowMultiple);
}

void load_weights(const WeightTable& table, WeightSource& source, Platform& platform,
                  const std::function<void()>& poll) {
  const CopyPlan plan = plan_copies(table.parts(), source.offers());
  if (!plan.incomplete.empty()) {
    const size_t others = plan.incomplete.size() - 1;
    fail<ModelError>("the checkpoint lacks {}{}", table.parts()[plan.incomplete.front()].name,
                     others > 0 ? fmt::format(" and {} more of the model's tensors", others) : "");
  }

  for (const Copy& copy : plan.copies) {
    const TensorPart& need = table.parts()[copy.need];
    const int64_t step = rows_per_read(need.shape);
    for (int64_t done = 0; done < copy.box.extent[0]; done += step) {
      poll();
      const Box box = copy.box.narrow(0, done, std::min(step, copy.box.extent[0] - done));
      const TensorView rows = source.read_rows(copy.offer, box.offset[0], box.extent[0]);
      const Box rows_box = Box::whole(need.shape).narrow(0, box.offset[0], box.extent[0]);
      platform.write_weight(table.weight(copy.need), box.relative_to(need.box),
                            slice(rows, box.relative_to(rows_box)));
    }
  }
}

}  // namespace lockstep::weights
