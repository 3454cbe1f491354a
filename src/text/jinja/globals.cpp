// The functions that transformers gives every template. The evaluator adds namespace(), and
// chat_variables() adds strftime_now().

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::text::jinja {
namespace {

Value range(const Arguments& arguments) {
  constexpr size_t kMaxItems = 100000;  // As in Jinja's sandbox.
  auto [start, stop, step] = arguments.bind({{"start"}, {"stop", Value()}, {"step", int64_t{1}}});
  if (arguments.positional.size() == 1) stop = std::exchange(start, int64_t{0});
  if (step.as_int() == 0) fail<InvalidArgument>("a range's step cannot be zero");
  List items;
  for (int64_t i = start.as_int(); step.as_int() > 0 ? i < stop.as_int() : i > stop.as_int();) {
    if (items.size() == kMaxItems) {
      fail<InvalidArgument>("a range exceeds the limit of {} items", kMaxItems);
    }
    items.emplace_back(i);
    i = calculate("+", i, step).as_int();
  }
  return items;
}

Value raise_exception(const Arguments& arguments) {
  throw Refusal(to_string(arguments.bind({{"message"}})[0]));
}

}  // namespace

Dict make_dict(const Arguments& arguments) {
  constexpr size_t kMaxPairs = 4096;  // Each is compared with those before it.
  const auto [source] = Arguments{arguments.positional}.bind({{"source", Dict()}});
  Dict entries;
  if (source.is_dict()) {
    entries = source.as_dict();
  } else {
    const List pairs = source.items();
    if (pairs.size() > kMaxPairs) {
      fail<InvalidArgument>("dict() exceeds the limit of {} pairs", kMaxPairs);
    }
    for (const Value& pair : pairs) {
      const auto [key, value] = Arguments{pair.items()}.bind({{"key"}, {"value"}});
      put(entries, key, value);
    }
  }
  for (const auto& [key, value] : arguments.keywords) put(entries, key, value);
  return entries;
}

std::optional<Value> find_global(std::string_view name) {
  if (name == "dict") return Value::function(make_dict);
  if (name == "raise_exception") return Value::function(raise_exception);
  if (name == "range") return Value::function(range);
  return std::nullopt;
}

}  // namespace lockstep::text::jinja
