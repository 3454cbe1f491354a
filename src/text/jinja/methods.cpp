// The methods of Python's str, dict and list that change nothing.

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode/utf8.h"

namespace lockstep::text::jinja {
namespace {

using strings::kNotFound;
using Methods = std::unordered_map<std::string_view, Builtin>;

strings::Delimiter delimiter_of(const Value& value) {
  return value.is_none() ? strings::Delimiter() : value.as_string();
}

Value list_of(const strings::Parts& parts) { return List(parts.begin(), parts.end()); }

template <auto Convert>
Value convert(const Value& text, const Arguments& arguments) {
  arguments.expect_none();
  return Convert(text.as_string());
}

template <auto Strip>
Value strip(const Value& text, const Arguments& arguments) {
  const auto [characters] = arguments.bind({{"chars", Value()}});
  return Strip(text.as_string(), delimiter_of(characters));
}

template <auto Split>
Value split(const Value& text, const Arguments& arguments) {
  const auto [separator, limit] = arguments.bind({{"sep", Value()}, {"maxsplit", int64_t{-1}}});
  return list_of(Split(text.as_string(), delimiter_of(separator), limit.as_int()));
}

Value split_lines(const Value& text, const Arguments& arguments) {
  arguments.expect_none();
  return list_of(strings::split_lines(text.as_string()));
}

template <bool AtStart>
Value has_affix(const Value& text, const Arguments& arguments) {
  const auto [affix] = arguments.bind({{"affix"}});
  const List choices = affix.type() == Value::Type::kTuple ? affix.as_list() : List{affix};
  return std::ranges::any_of(choices, [&](const Value& choice) {
    const std::string& whole = text.as_string();
    return AtStart ? whole.starts_with(choice.as_string()) : whole.ends_with(choice.as_string());
  });
}

template <bool AtStart>
Value remove_affix(const Value& text, const Arguments& arguments) {
  if (!has_affix<AtStart>(text, arguments).truthy()) return text;
  const size_t size = arguments.bind({{"affix"}})[0].as_string().size();
  return text.as_string().substr(AtStart ? size : 0, text.as_string().size() - size);
}

template <bool First>
Value find(const Value& text, const Arguments& arguments) {
  const auto [part] = arguments.bind({{"sub"}});
  const std::string_view whole = text.as_string();
  const size_t at = First ? strings::find(whole, part.as_string()) : whole.rfind(part.as_string());
  return at == kNotFound ? -1 : static_cast<int64_t>(utf8::count_characters(whole.substr(0, at)));
}

Value count_parts(const Value& text, const Arguments& arguments) {
  const auto [part] = arguments.bind({{"sub"}});
  if (part.as_string().empty()) return text.length() + 1;
  return std::ssize(strings::split(text.as_string(), part.as_string())) - 1;
}

Value replace_method(const Value& text, const Arguments& arguments) {
  const auto [old, fresh, count] = arguments.bind({{"old"}, {"new"}, {"count", int64_t{-1}}});
  return strings::replace(text.as_string(), old.as_string(), fresh.as_string(), count.as_int());
}

Value join_method(const Value& separator, const Arguments& arguments) {
  const List items = arguments.bind({{"iterable"}})[0].items();
  std::string result;
  for (const Value& item : items) {
    if (&item != items.data()) result += separator.as_string();
    result += item.as_string();
    require_within_size_limit(result.size());
  }
  return result;
}

/// What {}, {0} or {name} stands for.
const Value& format_field(std::string_view field, const Arguments& arguments, size_t& next) {
  if (const Value* value = arguments.keyword(field)) return *value;
  size_t index = field.empty() ? next++ : kNotFound;
  if (std::from_chars(field.begin(), field.end(), index).ptr != field.end() ||
      index >= arguments.positional.size()) {
    fail<InvalidArgument>("the format field {{{}}} has no value or is not supported", field);
  }
  return arguments.positional[index];
}

Value format_method(const Value& text, const Arguments& arguments) {
  std::string result;
  size_t next = 0;
  for (std::string_view rest = text.as_string(); !rest.empty();) {
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      rest.remove_prefix(1);
    } else if (rest.starts_with('{') || rest.starts_with('}')) {
      const size_t close = rest.find('}');
      if (close == 0 || close == kNotFound) fail<InvalidArgument>("a format has a single brace");
      result += to_string(format_field(rest.substr(1, close - 1), arguments, next));
      require_within_size_limit(result.size());
      rest.remove_prefix(close + 1);
      continue;
    }
    result += utf8::pop_front(rest);
  }
  return result;
}

Value get(const Value& dict, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind({{"key"}, {"default", Value()}});
  const Value* value = dict.find(key);
  return value != nullptr ? *value : fallback;
}

Value keys(const Value& dict, const Arguments& arguments) {
  arguments.expect_none();
  return dict.items();
}

Value values(const Value& dict, const Arguments& arguments) {
  arguments.expect_none();
  List result;
  for (const auto& entry : dict.as_dict()) result.push_back(entry.second);
  return result;
}

Value items(const Value& dict, const Arguments& arguments) {
  arguments.expect_none();
  List pairs;
  for (const auto& [key, value] : dict.as_dict()) {
    pairs.emplace_back(List{key, value}, Value::Type::kTuple);
  }
  return pairs;
}

Value copy(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return subject;
}

Value count_items(const Value& list, const Arguments& arguments) {
  return std::ranges::count(list.as_list(), arguments.bind({{"value"}})[0]);
}

Value index_of(const Value& list, const Arguments& arguments) {
  const auto item = std::ranges::find(list.as_list(), arguments.bind({{"value"}})[0]);
  if (item == list.as_list().end()) fail<InvalidArgument>("the value is not in the list");
  return item - list.as_list().begin();
}

const Methods& methods_of(const Value& subject) {
  static const Methods kOfStrings = {
      {"capitalize", convert<strings::capitalize>},
      {"count", count_parts},
      {"endswith", has_affix<false>},
      {"find", find<true>},
      {"format", format_method},
      {"join", join_method},
      {"lower", convert<strings::lower>},
      {"lstrip", strip<strings::lstrip>},
      {"removeprefix", remove_affix<true>},
      {"removesuffix", remove_affix<false>},
      {"replace", replace_method},
      {"rfind", find<false>},
      {"rsplit", split<strings::rsplit>},
      {"rstrip", strip<strings::rstrip>},
      {"split", split<strings::split>},
      {"splitlines", split_lines},
      {"startswith", has_affix<true>},
      {"strip", strip<strings::strip>},
      {"title", convert<strings::title>},
      {"upper", convert<strings::upper>},
  };
  static const Methods kOfDicts = {
      {"copy", copy}, {"get", get}, {"items", items}, {"keys", keys}, {"values", values}};
  static const Methods kOfLists = {{"copy", copy}, {"count", count_items}, {"index", index_of}};
  static const Methods kOfOthers;
  if (subject.is_string()) return kOfStrings;
  if (subject.is_dict()) return kOfDicts;
  return subject.is_list() ? kOfLists : kOfOthers;
}

}  // namespace

std::optional<Value> bind_method(const Value& subject, std::string_view name) {
  const Methods& methods = methods_of(subject);
  const auto entry = methods.find(name);
  if (entry == methods.end()) return std::nullopt;
  return Value::function(std::bind_front(entry->second, subject), subject);
}

Value call_method(const Value& subject, std::string_view name, const Arguments& arguments) {
  const std::optional<Value> method = bind_method(subject, name);
  if (!method) fail<InvalidArgument>("cannot apply {} to {}", name, subject.describe());
  return method->as_function()(arguments);
}

}  // namespace lockstep::text::jinja
