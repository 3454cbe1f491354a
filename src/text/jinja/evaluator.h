#pragma once

#include <cstdint>
#include <string>

#include "text/jinja/syntax.h"
#include "text/jinja/value.h"

namespace lockstep::text::jinja {

/// A step is one node of the tree, or 64 bytes that an operation reads or writes.
inline constexpr int64_t kMaxSteps = 50'000'000;

/// Runs a template. Throws Refusal if it calls raise_exception(), and otherwise InvalidArgument
/// with the line and the cause.
std::string render(const Block& program, Namespace variables, int64_t max_steps = kMaxSteps);

}  // namespace lockstep::text::jinja
