#pragma once

#include "cli/common/command.h"

namespace lockstep::cli {

void add_generate(Command program);

}  // namespace lockstep::cli
