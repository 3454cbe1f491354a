#include <utility>

#include "base/ascii.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {
namespace {

class LineSplitter final : public Splitter {
 public:
  explicit LineSplitter(InputFormat format) : format_(format) {}

  void feed(std::string_view bytes, std::deque<InputRow>& rows) override {
    while (!bytes.empty()) {
      std::string_view part = lines_.take(bytes);
      const bool ends_line = part.back() == '\n' || part.back() == '\r';
      if (ends_line) part.remove_suffix(1);
      line_ += part.substr(0, kByteOrderMark.size() + kMaxRowBytes + 1 - line_.size());
      if (ends_line) end_line(rows);
    }
  }

  void finish(std::deque<InputRow>& rows) override { end_line(rows); }

 private:
  void end_line(std::deque<InputRow>& rows) {
    std::string text = std::exchange(line_, {});
    // On any line, for files joined by cat.
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    // An overlong line never counts as blank: what was cut off may not be.
    if (text.size() > kMaxRowBytes) text.replace(kMaxRowBytes, std::string::npos, "?");
    if (trim(text).empty()) return;
    rows.push_back({row_count_++, lines_.line(), std::move(text), format_});
  }

  InputFormat format_;
  LineCounter lines_;
  std::string line_;
  int64_t row_count_ = 0;
};

}  // namespace

std::unique_ptr<Splitter> line_splitter(InputFormat format) {
  return std::make_unique<LineSplitter>(format);
}

}  // namespace lockstep::cli
