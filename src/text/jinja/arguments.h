#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::text::jinja {

/// A parameter is required unless it has a fallback.
struct Parameter {
  std::string_view name;
  std::optional<Value> fallback;
};

/// What a function, filter or test was called with.
class Arguments {
 public:
  /// Matches arguments to parameters as Python does, and refuses any that are left over:
  ///     const auto [text, count] = arguments.bind({{"text"}, {"count", Value()}});
  template <size_t N>
  std::array<Value, N> bind(const Parameter (&parameters)[N]) const {
    std::array<Value, N> values;
    bind(parameters, values);
    return values;
  }

  void bind(std::span<const Parameter> parameters, std::span<Value> values) const;
  void expect_none() const { bind({}, {}); }

  const Value* keyword(std::string_view name) const;
  /// These without the first `count` positional arguments.
  Arguments after(size_t count) const;
  size_t weight() const;

  List positional;
  Dict keywords;
};

}  // namespace lockstep::text::jinja
