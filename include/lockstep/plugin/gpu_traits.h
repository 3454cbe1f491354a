#pragma once

#include "lockstep/plugin/platform.h"

namespace lockstep {

/// Those traits of the platform "cuda" that do not depend on its device. With them, a host that has
/// no GPU can plan for one.
inline PlatformTraits gpu_traits() {
  return {.keeps_same_bits = true,
          .dtypes = {Dtype::kBF16},
          .times_ops = false,
          .runs_ahead = true,
          .commits_at_start = true,
          .step_tokens = 8192,
          .head_rows = 256};
}

}  // namespace lockstep
