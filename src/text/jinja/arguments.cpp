#include "text/jinja/arguments.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::text::jinja {

void Arguments::bind(std::span<const Parameter> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) {
    fail<InvalidArgument>("{} arguments were given where at most {} are supported",
                          positional.size(), parameters.size());
  }
  const auto open = parameters.subspan(positional.size());
  for (const auto& [name, value] : keywords) {
    if (std::ranges::find(open, name.as_string(), &Parameter::name) == open.end()) {
      fail<InvalidArgument>("the argument '{}' is not supported here", name.as_string());
    }
  }
  std::ranges::copy(positional, values.begin());
  for (size_t i = positional.size(); i < parameters.size(); ++i) {
    const auto& [name, fallback] = parameters[i];
    const Value* given = keyword(name);
    if (given == nullptr && !fallback) fail<InvalidArgument>("the argument '{}' is missing", name);
    values[i] = given != nullptr ? *given : *fallback;
  }
}

const Value* Arguments::keyword(std::string_view name) const {
  for (const auto& [key, value] : keywords) {
    if (key.as_string() == name) return &value;
  }
  return nullptr;
}

Arguments Arguments::after(size_t count) const {
  if (positional.size() < count) fail<InvalidArgument>("an argument is missing");
  return {List(positional.begin() + count, positional.end()), keywords};
}

size_t Arguments::weight() const {
  size_t total = 0;
  for (const Value& value : positional) total += value.weight();
  for (const auto& entry : keywords) total += entry.second.weight();
  return total;
}

}  // namespace lockstep::text::jinja
