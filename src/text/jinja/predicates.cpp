// Jinja's tests: `x is defined`.

#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace lockstep::text::jinja {
namespace {

using Type = Value::Type;

template <Type Expected>
bool has_type(const Value& value) {
  return value.type() == Expected;
}

bool is_divisible(const Value& value, const Value& divisor) {
  return calculate("%", value, divisor) == int64_t{0};
}

const std::unordered_map<std::string_view, bool (*)(const Value&)> kProperties = {
    {"boolean", has_type<Type::kBool>},
    {"callable", [](const Value& x) { return x.type() == Type::kFunction || x.is_undefined(); }},
    {"defined", [](const Value& x) { return !x.is_undefined(); }},
    {"even", [](const Value& x) { return is_divisible(x, int64_t{2}); }},
    {"false", [](const Value& x) { return x.type() == Type::kBool && !x.truthy(); }},
    {"float", has_type<Type::kFloat>},
    {"integer", has_type<Type::kInt>},
    {"iterable", [](const Value& x) { return x.is_iterable(); }},
    {"mapping", has_type<Type::kDict>},
    {"none", has_type<Type::kNone>},
    {"number", [](const Value& x) { return x.is_number(); }},
    {"odd", [](const Value& x) { return calculate("%", x, int64_t{2}) == int64_t{1}; }},
    {"sequence", [](const Value& x) { return x.is_iterable() && x.type() != Type::kGenerator; }},
    {"string", [](const Value& x) { return x.is_string(); }},
    {"true", [](const Value& x) { return x.type() == Type::kBool && x.truthy(); }},
    {"undefined", has_type<Type::kUndefined>},
};

const std::unordered_map<std::string_view, std::string_view> kComparisons = {
    {"==", "=="}, {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},         {"ne", "!="}, {"in", "in"},
    {"<", "<"},   {"lt", "<"},  {"lessthan", "<"}, {"<=", "<="},         {"le", "<="}, {">", ">"},
    {"gt", ">"},  {">=", ">="}, {"ge", ">="},      {"greaterthan", ">"},
};

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const auto property = kProperties.find(name); property != kProperties.end()) {
    arguments.expect_none();
    return property->second(subject);
  }
  const auto other = [&] { return arguments.bind({{"other"}})[0]; };
  if (const auto comparison = kComparisons.find(name); comparison != kComparisons.end()) {
    return compare(comparison->second, subject, other());
  }
  if (name == "divisibleby") return is_divisible(subject, other());
  if (name == "sameas") return subject.type() == other().type() && subject == other();
  fail<InvalidArgument>("the test '{}' is not supported", name);
}

}  // namespace lockstep::text::jinja
