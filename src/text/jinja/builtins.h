#pragma once

#include <optional>
#include <string_view>

#include "lockstep/error.h"
#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

/// What a template can call. A name that isn't supported is an InvalidArgument which says so.
namespace lockstep::text::jinja {

/// From a template's raise_exception(), with its message.
class Refusal : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A filter or method of `subject`.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

/// subject | name(arguments)
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
/// subject is name(arguments)
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);
/// subject.name as a function, if strings, dicts or lists have such a method.
std::optional<Value> bind_method(const Value& subject, std::string_view name);
/// subject.name(arguments)
Value call_method(const Value& subject, std::string_view name, const Arguments& arguments);
/// range, dict or raise_exception.
std::optional<Value> find_global(std::string_view name);

/// Python's dict(...).
Dict make_dict(const Arguments& arguments);

}  // namespace lockstep::text::jinja
