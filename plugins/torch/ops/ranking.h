#pragma once

#include <ATen/ATen.h>

namespace lockstep::aten {

/// Each row from its best to its worst. Equals keep their order, which topk() doesn't promise.
struct Ranking {
  explicit Ranking(const at::Tensor& merits) {
    std::tie(values, indices) = merits.sort(/*stable=*/true, /*dim=*/-1, /*descending=*/true);
  }

  at::Tensor best(int64_t count) const { return indices.narrow(-1, 0, count); }

  at::Tensor values;
  at::Tensor indices;
};

}  // namespace lockstep::aten
