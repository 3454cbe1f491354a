#include "layers/lora.h"

#include "weights/table/names.h"

namespace lockstep::layers {

op::Linear::Adapter LoraSite::declare(weights::WeightTable& table, const std::string& module,
                                      int64_t rank, float scale) const {
  const Shape a{rank, inputs};
  const Shape b{outputs, rank};
  return {.a = table.declare({weights::LoraMatrix{module, 'A'}.name(), a, Box::whole(a)}),
          .b = table.declare({weights::LoraMatrix{module, 'B'}.name(), b,
                              Box::whole(b).narrow(0, own.begin, own.size())}),
          .scale = scale};
}

}  // namespace lockstep::layers
