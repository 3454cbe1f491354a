#pragma once

#include "cli/common/command.h"

namespace lockstep::cli {

void add_info(Command program);

}  // namespace lockstep::cli
