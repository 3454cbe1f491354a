#pragma once

#include <vector>

#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// In eager mode each op is a group of its own. Fusion saves barriers and trips through memory,
/// and changes no arithmetic.
std::vector<OpGroup> group_ops(const Program& program, bool eager);

}  // namespace lockstep::cpu
