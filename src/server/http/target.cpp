#include "server/http/target.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/error.h"

namespace lockstep::server {
namespace {

template <typename Number>
bool reads_as(std::string_view text, Number& number, int base) {
  const char* begin = text.data();
  const char* end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, number, base);
  return error == std::errc() && stop == end;
}

// In a query, and only there, a plus is a space.
std::string unescape(std::string_view text) {
  std::string spaced(text);
  std::ranges::replace(spaced, '+', ' ');
  return percent_decode(spaced);
}

// Python's clients write True and False.
Json typed(const std::string& text) {
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  int64_t number = 0;
  return reads_as(text, number, 10) ? Json(number) : Json(text);
}

std::map<std::string, Json::Array> parse_query(std::string_view query) {
  std::map<std::string, Json::Array> parameters;
  while (!query.empty()) {
    const std::string_view pair = query.substr(0, query.find('&'));
    query.remove_prefix(std::min(query.size(), pair.size() + 1));
    if (pair.empty()) continue;
    const size_t equals = pair.find('=');
    const bool is_bare = equals == std::string_view::npos;
    parameters[unescape(pair.substr(0, equals))].push_back(
        is_bare ? Json(true) : typed(unescape(pair.substr(equals + 1))));
  }
  return parameters;
}

}  // namespace

std::string percent_decode(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      plain += text[i];
      continue;
    }
    uint8_t byte = 0;
    const std::string_view digits = text.substr(i + 1, 2);
    if (digits.size() < 2 || !reads_as(digits, byte, 16)) {
      fail<InvalidArgument>("a % in a URL must be followed by two hexadecimal digits");
    }
    plain += static_cast<char>(byte);
    i += digits.size();
  }
  return plain;
}

std::string_view path_of(std::string_view target) {
  std::string_view path = target.substr(0, target.find('?'));
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

Json parse_arguments(std::string_view target, std::string_view body) {
  Json arguments = body.empty() ? Json(Json::Object{}) : Json::parse(body);
  if (!arguments.is_object()) fail<InvalidArgument>("the body must be a JSON object");
  const size_t mark = target.find('?');
  if (mark == std::string_view::npos) return arguments;

  const auto parameters = parse_query(target.substr(mark + 1));
  Json::Object members = arguments.as_object();
  for (const auto& [key, value] : members) {
    if (parameters.contains(key))
      fail<InvalidArgument>("{} is in both the query and the body", Json(key).excerpt());
  }
  for (const auto& [key, values] : parameters) {
    members.emplace_back(key, values.size() == 1 ? values.front() : Json(values));
  }
  return members;
}

}  // namespace lockstep::server
