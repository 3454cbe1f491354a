#pragma once

#include "cli/common/command.h"

namespace lockstep::cli {

void add_serve(Command program);

}  // namespace lockstep::cli
