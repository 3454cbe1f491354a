// CSV and TSV: the only file that includes libcsv.

#include <csv.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/batch/splitter.h"
#include "cli/batch/table_header.h"
#include "cli/row.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kSeparators = ",;\t";
// Excel's first line, as in "sep=;".
constexpr std::string_view kSeparatorHint = "sep=";

bool is_separator_hint(std::string_view line) {
  return line.size() == kSeparatorHint.size() + 1 && line.starts_with(kSeparatorHint);
}

// Spreadsheets write semicolons where the comma marks decimals.
char separator_of(std::string_view header, InputFormat format) {
  if (is_separator_hint(header)) return header.back();
  const char usual = format == InputFormat::kTsv ? '\t' : ',';
  char commonest = usual;
  for (const char separator : kSeparators) {
    if (std::ranges::count(header, separator) > std::ranges::count(header, commonest)) {
      commonest = separator;
    }
  }
  return commonest;
}

// Spaces belong to their cells, unless the header has one after each separator.
bool is_padded(std::string_view header, char separator) {
  size_t at = header.find(separator);
  if (at == std::string_view::npos) return false;
  for (; at != std::string_view::npos; at = header.find(separator, at + 1)) {
    if (!header.substr(at + 1).starts_with(' ')) return false;
  }
  return true;
}

class TableSplitter final : public Splitter {
 public:
  TableSplitter(std::string_view first_line, InputFormat format, std::string prompt_key)
      : prompt_key_(std::move(prompt_key)), skips_hint_(is_separator_hint(first_line)) {
    const char separator = separator_of(first_line, format);
    ::csv_init(&parser_, kStrict);
    ::csv_set_delim(&parser_, separator);
    ::csv_set_blk_size(&parser_, 1 << 16);
    ::csv_set_space_func(&parser_, is_padded(first_line, separator) ? is_blank : is_nothing);
  }
  TableSplitter(const TableSplitter&) = delete;
  TableSplitter& operator=(const TableSplitter&) = delete;
  ~TableSplitter() override { ::csv_free(&parser_); }

  void feed(std::string_view bytes, std::deque<InputRow>& rows) override {
    if (lines_.line() == 0 && bytes.starts_with(kByteOrderMark)) {
      bytes.remove_prefix(kByteOrderMark.size());
    }
    while (!bytes.empty()) {
      const std::string_view part = lines_.take(bytes);
      if (row_bytes_ == 0) row_line_ = lines_.line();
      row_bytes_ += part.size();
      if (row_bytes_ > kMaxRowBytes) {
        fail<InvalidArgument>("line {}: the row is longer than the limit of {} MiB", row_line_,
                              kMaxRowBytes >> 20);
      }
      parse(part);
      if (row_ended_) end_row(rows);
    }
  }

  void finish(std::deque<InputRow>& rows) override {
    if (::csv_fini(&parser_, on_cell, on_row_end, this) != 0) {
      fail<InvalidArgument>("line {}: a quoted cell is never closed", row_line_);
    }
    end_row(rows);
  }

 private:
  static constexpr unsigned char kStrict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

  static int is_blank(unsigned char c) { return c == ' ' ? 1 : 0; }
  static int is_nothing(unsigned char /*c*/) { return 0; }
  static void on_row_end(int /*character*/, void* self) {
    static_cast<TableSplitter*>(self)->row_ended_ = true;
  }
  static void on_cell(void* text, size_t size, void* self) {
    static_cast<TableSplitter*>(self)->cells_.emplace_back(static_cast<const char*>(text), size);
  }

  // A quote within an unquoted cell, as in `a 5" nail`, is text. A stray one in a quoted cell is
  // refused, since that cell could swallow the next rows.
  void parse(std::string_view part) {
    const auto take = [&](size_t size) {
      part.remove_prefix(::csv_parse(&parser_, part.data(), size, on_cell, on_row_end, this));
    };
    for (take(part.size()); !part.empty(); take(part.size())) {
      if (::csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted != 0) {
        fail<InvalidArgument>(
            "line {}: a cell that starts with a quote must end with one, and have those inside it "
            "doubled",
            row_line_);
      }
      ::csv_set_opts(&parser_, 0);
      take(1);
      ::csv_set_opts(&parser_, kStrict);
    }
  }

  void end_row(std::deque<InputRow>& rows) {
    const Cells cells = std::exchange(cells_, {});
    row_ended_ = false;
    row_bytes_ = 0;
    if (std::ranges::all_of(cells, [](const auto& cell) { return trim(cell).empty(); })) return;
    if (std::exchange(skips_hint_, false)) return;
    InputRow row{.index = row_count_, .line = row_line_, .format = InputFormat::kCsv};
    if (!header_) {
      header_.emplace(cells, prompt_key_);
      return;
    }
    try {
      row.text = header_->to_row(cells).dump();
    } catch (const InvalidArgument& error) {
      row.error = error.what();
    }
    ++row_count_;
    rows.push_back(std::move(row));
  }

  csv_parser parser_{};
  std::string prompt_key_;
  bool skips_hint_;
  std::optional<TableHeader> header_;
  LineCounter lines_;
  Cells cells_;
  bool row_ended_ = false;
  size_t row_bytes_ = 0;
  int64_t row_line_ = 0;
  int64_t row_count_ = 0;
};

}  // namespace

std::unique_ptr<Splitter> table_splitter(std::string_view first_line, InputFormat format,
                                         const std::string& prompt_key) {
  return std::make_unique<TableSplitter>(first_line, format, prompt_key);
}

// Either it names a prompt's column, or it is a list of names with no spaces: "question,answer".
bool looks_like_header(std::string_view line) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz_";
  constexpr std::string_view kInNames = "abcdefghijklmnopqrstuvwxyz_0123456789";
  std::string names = lower_case(line);
  std::erase(names, '"');
  int count = 0;
  bool are_names = true;
  for (size_t at = 0, end = 0; at < names.size(); at = end + 1) {
    end = std::min(names.find_first_of(kSeparators, at), names.size());
    const std::string_view name = std::string_view(names).substr(at, end - at);
    if (name.empty()) continue;
    if (is_prompt_key(trim(name))) return true;
    are_names = are_names && kLetters.find(name[0]) != std::string_view::npos &&
                name.find_first_not_of(kInNames) == std::string_view::npos;
    ++count;
  }
  return is_separator_hint(line) || (are_names && count > 1);
}

}  // namespace lockstep::cli
