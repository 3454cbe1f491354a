#pragma once

#include <string_view>

#include "text/jinja/value.h"

/// Python's operators. They throw InvalidArgument where Python raises TypeError.
namespace lockstep::text::jinja {

/// One of + - * / // % ** and ~.
Value calculate(std::string_view op, const Value& left, const Value& right);
/// One of == != < <= > >= "in" and "not in".
bool compare(std::string_view op, const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

/// object.name: a method if there is one, and otherwise an item.
Value get_attribute(const Value& object, const Value& name);
/// object[key]: an item if there is one, and otherwise a method.
Value get_item(const Value& object, const Value& key);
/// object[start:stop:step]. A bound that is left out is None.
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace lockstep::text::jinja
