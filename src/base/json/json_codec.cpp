// Json's parser and printer: the only file that includes nlohmann.

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/error.h"
#include "base/json/json.h"

namespace lockstep {

/// Builds a Json from nlohmann's SAX events, and prints one.
class JsonCodec {
 public:
  /// Returns the text for nlohmann, which refuses NaN, Infinity and numbers past a double's range.
  /// Each of them becomes a 0 with spaces after it, and is put back when its event comes.
  std::string_view hide_unusual_numbers(std::string_view text) {
    constexpr std::string_view kDelimiters = "\"{}[],: \t\r\n";
    size_t numbers = 0;
    for (size_t at = 0, end = 0; at < text.size(); at = end) {
      end = text[at] == '"' ? end_of_string(text, at)
                            : std::min(text.find_first_of(kDelimiters, at), text.size());
      const std::string_view word = text.substr(at, end - at);
      if (word.empty()) {
        ++end;
      } else if (is_unusual_number(word)) {
        if (hidden_.empty()) edited_text_ = text;
        edited_text_.replace(at, word.size(), word.size(), ' ')[at] = '0';
        hidden_.emplace_back(numbers++, word);
      } else if (word[0] == '-' || is_digit(word[0])) {
        ++numbers;
      }
    }
    return hidden_.empty() ? text : edited_text_;
  }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add_number(value); }
  bool number_unsigned(uint64_t value) { return add_number(value); }
  bool string(std::string& value) { return add(value); }
  static bool binary(nlohmann::json::binary_t& /*never in text*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Json::Object{}); }
  bool start_array(size_t /*size*/) { return open(Json::Array{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool number_float(double /*value*/, std::string text) {
    std::ranges::replace(text, ',', '.');  // nlohmann has put in the locale's decimal point.
    return add_number(numeral(std::move(text)));
  }

  bool key(std::string& name) {
    std::get<Json::Object>(open_.back().value_).emplace_back(name, nullptr);
    return true;
  }

  static bool parse_error(size_t position, const std::string& /*token*/,
                          const nlohmann::json::exception& error) {
    fail<InvalidArgument>("invalid JSON at byte {}: {}", position, cause(error.what()));
  }

  Json take() { return std::move(root_); }

  static void print(const Json& json, int indent, int depth, std::string& out) {
    std::visit([&](const auto& value) { print_value(value, indent, depth, out); }, json.value_);
  }

 private:
  static bool is_digit(char c) { return c >= '0' && c <= '9'; }

  static size_t end_of_string(std::string_view text, size_t quote) {
    size_t at = quote + 1;
    while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
    return std::min(at + 1, text.size());
  }

  // Whether it has JSON's form of a number, which is stricter than strtod's.
  static bool is_numeral(std::string_view rest) {
    const auto skip = [&](std::string_view any_of) {
      const bool is_there = !rest.empty() && any_of.find(rest[0]) != std::string_view::npos;
      if (is_there) rest.remove_prefix(1);
      return is_there;
    };
    const auto skip_digits = [&] {
      const size_t count = std::ranges::find_if_not(rest, is_digit) - rest.begin();
      rest.remove_prefix(count);
      return count > 0;
    };
    skip("-");
    if (!(skip("0") || skip_digits()) || (skip(".") && !skip_digits())) return false;
    if (!skip("eE")) return rest.empty();
    skip("+-");
    return skip_digits() && rest.empty();
  }

  static bool is_unusual_number(std::string_view word) {
    constexpr size_t kDigitsOfLargestDouble = 309;
    if (word == "NaN" || word == "Infinity" || word == "-Infinity") return true;
    if (!is_numeral(word)) return false;
    const bool may_overflow =
        word.size() >= kDigitsOfLargestDouble || word.find_first_of("eE") != std::string_view::npos;
    return may_overflow && std::isinf(numeral(std::string(word)).nearest_double());
  }

  static Json numeral(std::string text) {
    Json number;
    number.value_ = Json::Numeral{std::move(text)};
    return number;
  }

  // Drops nlohmann's error id and its quote of the input, which may be huge or not UTF-8.
  static std::string_view cause(std::string_view text) {
    text = text.substr(0, std::min(text.find("; last read"), text.find(" parsing '")));
    const size_t dash = text.find(" - ");
    return dash != std::string_view::npos ? text.substr(dash + 3) : text.substr(text.find(' ') + 1);
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* items = std::get_if<Json::Array>(&open_.back().value_)) {
      items->push_back(std::move(value));
    } else {
      std::get<Json::Object>(open_.back().value_).back().second = std::move(value);
    }
    return true;
  }

  bool add_number(Json value) {
    if (!hidden_.empty() && hidden_.front().first == number_count_) {
      value = numeral(std::string(hidden_.front().second));
      hidden_.pop_front();
    }
    ++number_count_;
    return add(std::move(value));
  }

  bool open(Json container) {
    if (open_.size() == Json::kMaxDepth) {
      fail<InvalidArgument>("JSON is nested deeper than the limit of {} levels", Json::kMaxDepth);
    }
    open_.push_back(std::move(container));
    return true;
  }

  bool close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }

  static void new_line(int indent, int depth, std::string& out) {
    if (indent > 0) out.append("\n").append(static_cast<size_t>(indent) * depth, ' ');
  }

  template <typename T>
  static void print_value(const T& value, int /*indent*/, int /*depth*/, std::string& out) {
    if constexpr (std::is_same_v<T, std::monostate>) {
      out += "null";
    } else if constexpr (std::is_same_v<T, Json::Numeral>) {
      out += value.text;
    } else if constexpr (std::is_integral_v<T>) {
      fmt::format_to(std::back_inserter(out), "{}", value);
    } else {
      out += nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    }
  }

  static void print_value(const std::pair<std::string, Json>& member, int indent, int depth,
                          std::string& out) {
    print_value(member.first, indent, depth, out);
    out += indent > 0 ? ": " : ":";
    print(member.second, indent, depth, out);
  }

  static void print_value(const Json& item, int indent, int depth, std::string& out) {
    print(item, indent, depth, out);
  }

  template <typename Item>
  static void print_value(const std::vector<Item>& items, int indent, int depth, std::string& out) {
    constexpr std::string_view kBrackets = std::is_same_v<Item, Json> ? "[]" : "{}";
    out += kBrackets[0];
    for (const Item& item : items) {
      if (&item != items.data()) out += ',';
      new_line(indent, depth + 1, out);
      print_value(item, indent, depth + 1, out);
    }
    if (!items.empty()) new_line(indent, depth, out);
    out += kBrackets[1];
  }

  Json root_;
  std::vector<Json> open_;
  std::string edited_text_;
  std::deque<std::pair<size_t, std::string_view>> hidden_;  // By their places among the numbers.
  size_t number_count_ = 0;
};

Json Json::parse(std::string_view text) {
  // nlohmann takes a NUL for the end of the input, and would drop what follows.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail<InvalidArgument>("invalid JSON at byte {}: a NUL byte", nul + 1);
  }
  JsonCodec codec;
  nlohmann::json::sax_parse(codec.hide_unusual_numbers(text), &codec);
  return codec.take();
}

std::string Json::dump(int indent) const {
  std::string out;
  JsonCodec::print(*this, indent, 0, out);
  return out;
}

}  // namespace lockstep
