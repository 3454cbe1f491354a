#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>
#include <optional>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

using Type = Value::Type;
// Holds any product of two 64-bit integers.
__extension__ using Wide = __int128;

[[noreturn]] void refuse_operands(std::string_view op, const Value& left, const Value& right) {
  fail<InvalidArgument>("cannot apply {} to {} and {}", op, left.describe(), right.describe());
}

int64_t narrow(Wide value) {
  if (value != static_cast<int64_t>(value)) {
    fail<InvalidArgument>("integers beyond 64 bits are not supported");
  }
  return static_cast<int64_t>(value);
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const Wide root = power(base, exponent / 2);
  return narrow(Wide{narrow(root * root)} * (exponent % 2 == 1 ? base : 1));
}

// Python rounds quotients down, so a remainder has the sign of the divisor.
template <typename Number>
Number with_sign_of(Number divisor, Number remainder) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

int64_t calculate_integers(std::string_view op, Wide left, Wide right) {
  if (op == "+") return narrow(left + right);
  if (op == "-") return narrow(left - right);
  if (op == "*") return narrow(left * right);
  if (op == "**") return power(narrow(left), narrow(right));
  const Wide remainder = with_sign_of(right, left % right);
  return narrow(op == "%" ? remainder : (left - remainder) / right);
}

double calculate_floats(std::string_view op, double left, double right) {
  if (op == "+") return left + right;
  if (op == "-") return left - right;
  if (op == "*") return left * right;
  if (op == "/") return left / right;
  if (op == "**") return std::pow(left, right);
  const double remainder = with_sign_of(right, std::fmod(left, right));
  return op == "%" ? remainder : std::round((left - remainder) / right);
}

Value calculate_numbers(std::string_view op, const Value& left, const Value& right) {
  if ((op == "/" || op == "//" || op == "%") && !right.truthy()) {
    fail<InvalidArgument>("division by zero");
  }
  const bool gives_fraction = op == "/" || (op == "**" && right.as_double() < 0);
  if (left.is_integer() && right.is_integer() && !gives_fraction) {
    return calculate_integers(op, left.as_int(), right.as_int());
  }
  return calculate_floats(op, left.as_double(), right.as_double());
}

bool is_indexable(const Value& value) {
  return value.is_string() || value.type() == Type::kList || value.type() == Type::kTuple;
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (left.type() != Type::kMarkup && right.type() != Type::kMarkup) {
      return left.as_string() + right.as_string();
    }
    return {to_markup(left).as_string() + to_markup(right).as_string(), Type::kMarkup};
  }
  if (left.type() != right.type() || !is_indexable(left)) refuse_operands("+", left, right);
  List items = left.as_list();
  items.insert(items.end(), right.as_list().begin(), right.as_list().end());
  return {std::move(items), left.type()};
}

template <typename Sequence>
Sequence repeated(const Sequence& sequence, int64_t count) {
  Sequence result;
  if (sequence.empty() || count <= 0) return result;
  require_within_size_limit(count);
  require_within_size_limit(count * sequence.size() * sizeof sequence[0]);
  while (count-- > 0) result.insert(result.end(), sequence.begin(), sequence.end());
  return result;
}

Value repeat(const Value& sequence, int64_t count) {
  if (sequence.is_string()) return {repeated(sequence.as_string(), count), sequence.type()};
  return {repeated(sequence.as_list(), count), sequence.type()};
}

/// "%s and %d" % (a, b)
Value interpolate(std::string_view format, const Value& operand) {
  const List values = operand.type() == Type::kTuple ? operand.as_list() : List{operand};
  auto value = values.begin();
  std::string result;
  for (size_t at = format.find('%'); at != std::string_view::npos; at = format.find('%')) {
    result += format.substr(0, at);
    format.remove_prefix(at + 1);
    const std::string_view conversion = utf8::pop_front(format);
    if (conversion == "%") {
      result += '%';
    } else if (conversion != "s" && conversion != "d") {
      fail<InvalidArgument>("the format %{} is not supported", conversion);
    } else if (value == values.end()) {
      fail<InvalidArgument>("too few values for the format");
    } else {
      result += to_string(conversion == "d" ? Value(value->as_int()) : *value);
      ++value;
    }
  }
  if (value != values.end()) fail<InvalidArgument>("too many values for the format");
  return result.append(format);
}

std::partial_ordering order(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.as_int() <=> right.as_int();
  if (left.is_number() && right.is_number()) return left.as_double() <=> right.as_double();
  if (left.is_string() && right.is_string()) return left.as_string() <=> right.as_string();
  if (left.type() != right.type() || !is_indexable(left)) refuse_operands("<", left, right);
  const auto [a, b] = std::ranges::mismatch(left.as_list(), right.as_list());
  if (a != left.as_list().end() && b != right.as_list().end()) return order(*a, *b);
  return left.length() <=> right.length();
}

bool contains(const Value& container, const Value& item) {
  if (container.is_undefined()) return false;
  if (container.is_dict()) return container.find(item) != nullptr;
  if (container.is_list()) return std::ranges::count(container.as_list(), item) > 0;
  if (!container.is_string() || !item.is_string()) refuse_operands("in", item, container);
  return strings::find(container.as_string(), item.as_string()) != std::string_view::npos;
}

std::optional<Value> find_item(const Value& object, const Value& key) {
  if (object.is_undefined()) fail<InvalidArgument>("cannot look inside {}", object.describe());
  if (object.is_dict()) {
    if (const Value* value = object.find(key)) return *value;
  } else if (object.type() == Type::kNamespace && key.is_string()) {
    const auto entry = object.as_namespace().find(key.as_string());
    if (entry != object.as_namespace().end()) return entry->second;
  } else if (is_indexable(object) && key.is_integer()) {
    const int64_t length = object.length();
    const int64_t index = key.as_int() < 0 ? key.as_int() + length : key.as_int();
    if (index < 0 || index >= length) return std::nullopt;
    return object.is_list() ? object.as_list()[index] : slice(object, index, index + 1, {});
  }
  return std::nullopt;
}

/// The `count` indices first, first + step, ...
struct Stride {
  int64_t first;
  int64_t step;
  int64_t count;
};

Stride resolve_slice(int64_t length, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.as_int(), -length - 1, length + 1);
  if (stride == 0) fail<InvalidArgument>("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is_none()) return fallback;
    const int64_t index = bound.as_int();
    return std::clamp(index < 0 ? index + length : index, lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  const int64_t distance = stride > 0 ? end - first : first - end;
  return {first, stride, distance > 0 ? (distance - 1) / std::abs(stride) + 1 : 0};
}

std::string slice_string(std::string_view text, Stride stride) {
  std::string result;
  size_t position = 0;
  int64_t distance = stride.first;
  for (int64_t i = 0; i < stride.count; ++i, distance = stride.step) {
    for (; distance > 0; --distance) position = utf8::next(text, position);
    for (; distance < 0; ++distance) position = utf8::previous(text, position);
    result += text.substr(position, utf8::next(text, position) - position);
  }
  return result;
}

}  // namespace

Value calculate(std::string_view op, const Value& left, const Value& right) {
  if (op == "~") return to_string(left) + to_string(right);
  if (left.is_number() && right.is_number()) return calculate_numbers(op, left, right);
  if (op == "+") return concatenate(left, right);
  if (op == "*" && is_indexable(left) && right.is_integer()) return repeat(left, right.as_int());
  if (op == "*" && left.is_integer() && is_indexable(right)) return repeat(right, left.as_int());
  if (op == "%" && left.is_string()) return interpolate(left.as_string(), right);
  refuse_operands(op, left, right);
}

bool compare(std::string_view op, const Value& left, const Value& right) {
  if (op == "==") return left == right;
  if (op == "!=") return left != right;
  if (op == "in") return contains(right, left);
  if (op == "not in") return !contains(right, left);
  const std::partial_ordering ordering = order(left, right);
  if (op == "<") return std::is_lt(ordering);
  if (op == "<=") return std::is_lteq(ordering);
  return op == ">" ? std::is_gt(ordering) : std::is_gteq(ordering);
}

bool less(const Value& left, const Value& right) { return std::is_lt(order(left, right)); }

Value get_attribute(const Value& object, const Value& name) {
  if (auto method = bind_method(object, name.as_string())) return *std::move(method);
  return get_item(object, name);
}

Value get_item(const Value& object, const Value& key) {
  if (auto item = find_item(object, key)) return *std::move(item);
  if (key.is_integer()) return Value::undefined(fmt::format("item {}", key.as_int()));
  if (!key.is_string()) return Value::undefined("item");
  if (auto method = bind_method(object, key.as_string())) return *std::move(method);
  return Value::undefined(key.as_string());
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!is_indexable(object)) fail<InvalidArgument>("cannot slice {}", object.describe());
  const Stride stride = resolve_slice(object.length(), start, stop, step);
  if (object.is_string()) return {slice_string(object.as_string(), stride), object.type()};
  List items;
  for (int64_t i = 0; i < stride.count; ++i) {
    items.push_back(object.as_list()[stride.first + i * stride.step]);
  }
  return {std::move(items), object.type()};
}

}  // namespace lockstep::text::jinja
