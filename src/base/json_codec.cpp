// Json's parser and printer: the only file that includes nlohmann.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace lockstep {

/// Builds a Json from nlohmann's SAX events, and prints one.
class JsonCodec {
 public:
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(value); }
  static bool binary(nlohmann::json::binary_t& /*never in text*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Json::Object{}); }
  bool start_array(size_t /*size*/) { return open(Json::Array{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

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
};

Json Json::parse(std::string_view text) {
  // nlohmann takes a NUL for the end of the input, and would drop what follows.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail<InvalidArgument>("invalid JSON at byte {}: a NUL byte", nul + 1);
  }
  JsonCodec codec;
  nlohmann::json::sax_parse(text, &codec);
  return codec.take();
}

std::string Json::dump(int indent) const {
  std::string out;
  JsonCodec::print(*this, indent, 0, out);
  return out;
}

}  // namespace lockstep
