#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace lockstep::text::jinja {

/// Throws InvalidArgument with the line and the cause.
Block parse(std::string_view source);

}  // namespace lockstep::text::jinja
