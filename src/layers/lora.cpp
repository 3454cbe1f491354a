#include "layers/lora.h"

#include "weights/table/names.h"

namespace lockstep::layers {

std::vector<op::Linear::Adapter> LoraSite::declare(weights::WeightTable& table,
                                                   const std::string& module, int64_t rank,
                                                   float scale) const {
  const Shape a{rank, inputs};
  const Shape b{outputs, rank};
  const Box held = Box::whole(a).narrow(1, 0, is_elsewhere ? 0 : inputs);
  const Weight down = table.declare({weights::LoraMatrix{module, 'A'}.name(), a, held});
  std::vector<op::Linear::Adapter> adapters;
  for (const Part& part : parts) {
    const Box box = Box::whole(b).narrow(0, part.rows.begin, part.rows.size());
    const Weight up = table.declare({weights::LoraMatrix{module, 'B'}.name(), b, box});
    adapters.push_back({.a = down, .b = up, .scale = scale});
  }
  return adapters;
}

}  // namespace lockstep::layers
