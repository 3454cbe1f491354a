// Jinja's filters, with transformers' tojson.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

using Type = Value::Type;

template <Value (*Convert)(const Value&)>
Value plain(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return Convert(subject);
}

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strings::strip(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// Conversions

Value or_default(const Value& subject, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.bind({{"default_value", ""}, {"boolean", false}});
  return subject.is_undefined() || (if_false.truthy() && !subject.truthy()) ? fallback : subject;
}

std::optional<double> number_in(const Value& value) {
  if (value.is_string()) return parse_number<double>(value.as_string());
  if (value.is_number() || value.is_undefined()) return value.as_double();
  return std::nullopt;
}

Value to_float(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({{"default", 0.0}});
  const std::optional<double> number = number_in(subject);
  return number ? *number : fallback;
}

Value to_int(const Value& subject, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({{"default", int64_t{0}}});
  if (subject.is_integer()) return subject.as_int();
  if (subject.is_string()) {
    if (const auto exact = parse_number<int64_t>(subject.as_string())) return *exact;
  }
  const std::optional<double> number = number_in(subject);
  return number && std::abs(*number) < 0x1p63 ? static_cast<int64_t>(*number) : fallback;
}

Value absolute(const Value& x) { return x.as_double() < 0 ? calculate("-", int64_t{0}, x) : x; }
Value as_text(const Value& x) { return x.is_string() ? x : Value(to_string(x)); }
Value mark_safe(const Value& x) { return {to_string(x), Type::kMarkup}; }

/// An indentation is a string or a number of spaces.
std::string indentation(const Value& width) {
  return (width.is_string() ? width : calculate("*", " ", width)).as_string();
}

Value tojson(const Value& subject, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.bind({{"ensure_ascii", false},
                      {"indent", Value()},
                      {"separators", Value()},
                      {"sort_keys", false}});
  JsonStyle style{.ensure_ascii = ensure_ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (!indent.is_none()) {
    style.indent = indentation(indent);
    style.item_separator = ",";
  }
  if (!separators.is_none()) {
    const auto [item, key] = Arguments{separators.items()}.bind({{"item"}, {"key"}});
    style.item_separator = item.as_string();
    style.key_separator = key.as_string();
  }
  return to_json(subject, style);
}

// Text

Value upper(const Value& x) { return strings::upper(to_string(x)); }
Value lower(const Value& x) { return strings::lower(to_string(x)); }
Value capitalize(const Value& x) { return strings::capitalize(to_string(x)); }

// Unlike str.title(), this leaves "it's" one word.
Value title(const Value& subject) {
  const std::string text = to_string(subject);
  std::string result;
  bool starts_word = true;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view character = utf8::pop_front(rest);
    result += starts_word ? strings::upper(character) : strings::lower(character);
    starts_word = strings::strip(strings::strip(character), "-({[<").empty();
  }
  return result;
}

Value trim(const Value& subject, const Arguments& arguments) {
  return call_method(as_text(subject), "strip", arguments);
}

Value replace(const Value& subject, const Arguments& arguments) {
  const auto [old, fresh, count] = arguments.bind({{"old"}, {"new"}, {"count", Value()}});
  return strings::replace(to_string(subject), to_string(old), to_string(fresh),
                          count.is_none() ? -1 : count.as_int());
}

Value format(const Value& subject, const Arguments& arguments) {
  Arguments{{}, arguments.keywords}.expect_none();
  return calculate("%", as_text(subject), {arguments.positional, Type::kTuple});
}

Value indent(const Value& subject, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.bind({{"width", int64_t{4}}, {"first", false}, {"blank", false}});
  const std::string margin = indentation(width);
  const std::string text = subject.as_string() + '\n';
  const strings::Parts lines = strings::split_lines(text);
  std::string result = first.truthy() ? margin : "";
  result += lines[0];
  for (const std::string_view line : std::span(lines).subspan(1)) {
    result += '\n';
    if (!line.empty() || blank.truthy()) result += margin;
    result += line;
    require_within_size_limit(result.size());
  }
  return result;
}

// Sequences

/// item.a.b for the path "a.b", and the item itself for None.
Value follow(Value item, const Value& path) {
  if (path.is_none()) return item;
  if (!path.is_string()) return get_item(item, path);
  for (const std::string_view part : strings::split(path.as_string(), ".")) {
    const std::optional<int64_t> index = parse_number<int64_t>(part);
    item = get_item(item, index ? Value(*index) : Value(part));
  }
  return item;
}

Value length(const Value& x) { return x.length(); }
Value to_list(const Value& x) { return x.items(); }

template <bool First>
Value end_item(const Value& subject) {
  const List items = subject.items();
  if (items.empty()) return Value::undefined("an item of an empty sequence");
  return First ? items.front() : items.back();
}

Value reverse(const Value& subject) {
  if (subject.is_string()) return slice(subject, {}, {}, int64_t{-1});
  const List items = subject.items();
  return {List(items.rbegin(), items.rend()), Type::kGenerator};
}

Value pairs(const Value& dict) {
  return {dict.is_undefined() ? List() : call_method(dict, "items", {}).as_list(),
          Type::kGenerator};
}

Value join(const Value& subject, const Arguments& arguments) {
  const auto [separator, path] = arguments.bind({{"d", ""}, {"attribute", Value()}});
  List texts = subject.items();
  for (Value& item : texts) item = as_text(follow(item, path));
  return call_method(as_text(separator), "join", {List{Value(std::move(texts))}});
}

Value sum(const Value& subject, const Arguments& arguments) {
  auto [path, total] = arguments.bind({{"attribute", Value()}, {"start", int64_t{0}}});
  for (const Value& item : subject.items()) total = calculate("+", total, follow(item, path));
  return total;
}

Value map_item(const Value& item, const Arguments& arguments) {
  if (!arguments.positional.empty()) {
    return apply_filter(arguments.positional[0].as_string(), item, arguments.after(1));
  }
  const auto [path, fallback] = arguments.bind({{"attribute"}, {"default", Value()}});
  const Value value = follow(item, path);
  return value.is_undefined() && !fallback.is_none() ? fallback : value;
}

// This and select() take None for an empty list, as Jinja does.
Value map(const Value& subject, const Arguments& arguments) {
  List items = subject.truthy() ? subject.items() : List();
  size_t weight = 0;
  for (Value& item : items) {
    item = map_item(item, arguments);
    require_within_size_limit(weight += item.weight());
  }
  return {std::move(items), Type::kGenerator};
}

template <bool Keep, bool ByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  const Arguments test = arguments.after(ByAttribute ? 1 : 0);
  const auto passes = [&](const Value& item) {
    const Value value = ByAttribute ? follow(item, arguments.positional[0]) : item;
    if (test.positional.empty()) return value.truthy();
    return apply_test(test.positional[0].as_string(), value, test.after(1));
  };
  List items = subject.truthy() ? subject.items() : List();
  std::erase_if(items, [&](const Value& item) { return passes(item) != Keep; });
  return {std::move(items), Type::kGenerator};
}

// Ordering

/// The items of a sequence, each after the key that it is compared by.
Dict with_keys(const Value& sequence, const Value& path, const Value& case_sensitive) {
  Dict keyed;
  for (const Value& item : sequence.items()) {
    const Value key = follow(item, path);
    keyed.emplace_back(key.is_string() && !case_sensitive.truthy() ? lower(key) : key, item);
  }
  return keyed;
}

Dict with_keys(const Value& sequence, const Arguments& arguments) {
  const auto [exact, path] = arguments.bind({{"case_sensitive", false}, {"attribute", Value()}});
  return with_keys(sequence, path, exact);
}

Value sorted(Dict keyed, bool descending) {
  const auto precedes = [&](const Value& a, const Value& b) {
    return descending ? less(b, a) : less(a, b);
  };
  std::ranges::stable_sort(keyed, precedes, &Dict::value_type::first);
  List items;
  for (auto& entry : keyed) items.push_back(std::move(entry.second));
  return items;
}

Value sort(const Value& subject, const Arguments& arguments) {
  const auto [descending, exact, path] =
      arguments.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", Value()}});
  return sorted(with_keys(subject, path, exact), descending.truthy());
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  const auto [exact, by, descending] =
      arguments.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by != "key" && by != "value") fail<InvalidArgument>("dictsort sorts by 'key' or 'value'");
  const int64_t column = by == "key" ? 0 : 1;
  return sorted(with_keys(call_method(subject, "items", {}), column, exact), descending.truthy());
}

template <bool Largest>
Value extreme(const Value& subject, const Arguments& arguments) {
  return end_item<true>(sorted(with_keys(subject, arguments), Largest));
}

Value unique(const Value& subject, const Arguments& arguments) {
  std::unordered_multimap<std::string, Value> seen;  // By text, which narrows the comparisons.
  List items;
  for (const auto& [key, item] : with_keys(subject, arguments)) {
    const std::string text = to_string(key.is_number() ? key.as_double() : key);
    const auto [first, last] = seen.equal_range(text);
    if (std::ranges::count(first, last, key, &decltype(seen)::value_type::second) > 0) continue;
    seen.emplace(text, key);
    items.push_back(item);
  }
  return {std::move(items), Type::kGenerator};
}

const std::unordered_map<std::string_view, Builtin> kFilters = {
    {"abs", plain<absolute>},
    {"capitalize", plain<capitalize>},
    {"count", plain<length>},
    {"d", or_default},
    {"default", or_default},
    {"dictsort", dictsort},
    {"e", plain<to_markup>},
    {"escape", plain<to_markup>},
    {"first", plain<end_item<true>>},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"items", plain<pairs>},
    {"join", join},
    {"last", plain<end_item<false>>},
    {"length", plain<length>},
    {"list", plain<to_list>},
    {"lower", plain<lower>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace", replace},
    {"reverse", plain<reverse>},
    {"safe", plain<mark_safe>},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", plain<as_text>},
    {"sum", sum},
    {"title", plain<title>},
    {"tojson", tojson},
    {"trim", trim},
    {"unique", unique},
    {"upper", plain<upper>},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto filter = kFilters.find(name);
  if (filter == kFilters.end()) fail<InvalidArgument>("the filter '{}' is not supported", name);
  return filter->second(subject, arguments);
}

}  // namespace lockstep::text::jinja
