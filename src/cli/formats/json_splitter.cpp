#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json/json.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {
namespace {

/// It only finds where each row ends. Parsing a row finds its other faults, which are its alone.
class JsonSplitter final : public Splitter {
 public:
  void feed(std::string_view bytes, std::deque<InputRow>& rows) override {
    while (!bytes.empty()) {
      for (std::string_view part = lines_.take(bytes); !part.empty(); part.remove_prefix(1)) {
        if (row_.text.empty() && !starts_row(part)) continue;
        add(part[0]);
        if (depth_ > 0 || in_string_) continue;
        row_.index = row_count_++;
        rows.push_back(std::exchange(row_, {}));
      }
    }
  }

  void finish(std::deque<InputRow>& /*rows*/) override {
    if (!row_.text.empty()) {
      fail<InvalidArgument>("the row that starts on line {} is never closed", row_.line);
    }
    if (in_array_) fail<InvalidArgument>("its JSON array is never closed");
  }

 private:
  // For the first character of `rest`, which stands between rows.
  bool starts_row(std::string_view rest) {
    const char c = rest[0];
    if (c == '{' || (in_array_ && (c == '"' || c == '['))) {
      row_ = {.line = lines_.line(), .format = InputFormat::kJson};
      return true;
    }
    if (c == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
    } else if (c != ',' && !is_space(c) && kByteOrderMark.find(c) == std::string_view::npos) {
      fail<InvalidArgument>("line {}: expected a JSON object, not {}", lines_.line(),
                            Json(trim(rest)).excerpt());
    }
    return false;
  }

  void add(char c) {
    if (row_.text.size() <= kMaxRowBytes) row_.text += c;
    if (!in_string_) {
      in_string_ = c == '"';
      depth_ += (c == '{' || c == '[' ? 1 : 0) - (c == '}' || c == ']' ? 1 : 0);
    } else if (c == '\n' || c == '\r') {
      fail<InvalidArgument>("line {}: a string is not closed before the line ends", lines_.line());
    } else if (!std::exchange(after_backslash_, false)) {
      after_backslash_ = c == '\\';
      in_string_ = c != '"';
    }
  }

  LineCounter lines_;
  InputRow row_;
  int64_t row_count_ = 0;
  int64_t depth_ = 0;
  bool in_array_ = false;
  bool in_string_ = false;
  bool after_backslash_ = false;
};

}  // namespace

std::unique_ptr<Splitter> json_splitter() { return std::make_unique<JsonSplitter>(); }

}  // namespace lockstep::cli
