#pragma once

#include "lockstep/info.h"
#include "lockstep/tensor.h"

namespace lockstep::cpu {

/// Of the best kernel set, for matrices of that dtype.
Roofline measure_roofline(int threads, Dtype dtype);

}  // namespace lockstep::cpu
