#pragma once

#include <cstdint>

namespace lockstep::gpu {

/// What joins the two halves of a gated MLP: op::GatedSilu, op::GatedGelu or op::Experts::Clamp.
struct Activation {
  enum class Kind : uint8_t { kSilu, kGelu, kClamped };

  Kind kind = Kind::kSilu;
  float alpha = 1;
  float limit = 0;
};

}  // namespace lockstep::gpu
