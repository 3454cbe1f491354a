// CSV and TSV: the only file that includes libcsv.

#include <csv.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <sstream>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/formats/splitter.h"
#include "cli/formats/table_header.h"
#include "protocol/rows/row_keys.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kSeparators = ",;\t";
// Excel's first line, as in "sep=;".
constexpr std::string_view kSeparatorHint = "sep=";
constexpr std::string_view kIfQuotesAreText =
    "; if this file's quotes are text, pass --input-format unquoted-tsv";

bool is_separator_hint(std::string_view line) {
  return line.size() == kSeparatorHint.size() + 1 && line.starts_with(kSeparatorHint);
}

// Spreadsheets write semicolons where the comma marks decimals.
char separator_of(std::string_view header, InputFormat format) {
  if (format == InputFormat::kUnquotedTsv) return '\t';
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
      : prompt_key_(std::move(prompt_key)),
        skips_hint_(is_separator_hint(first_line)),
        separator_(separator_of(first_line, format)) {
    ::csv_init(&parser_, kStrict);
    ::csv_set_delim(&parser_, separator_);
    if (format == InputFormat::kUnquotedTsv) ::csv_set_quote(&parser_, kNotInUtf8);
    ::csv_set_blk_size(&parser_, 1 << 16);
    ::csv_set_space_func(&parser_, is_padded(first_line, separator_) ? is_blank : is_nothing);
  }
  TableSplitter(const TableSplitter&) = delete;
  TableSplitter& operator=(const TableSplitter&) = delete;
  ~TableSplitter() override { ::csv_free(&parser_); }

  void feed(std::string_view bytes, std::deque<InputRow>& rows) override {
    while (!bytes.empty()) {
      std::string_view part = lines_.take(bytes);
      if (row_bytes_ == 0) row_line_ = lines_.line();
      // Files that were joined by `cat` have one each.
      if (row_bytes_ == 0 && part.starts_with(kByteOrderMark)) {
        part.remove_prefix(kByteOrderMark.size());
        row_starts_file_ = true;
      }
      row_has_quote_ |= part.find('"') != std::string_view::npos;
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
  static constexpr unsigned char kNotInUtf8 = 0xFF;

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
            "doubled{}",
            row_line_, separator_ == '\t' ? kIfQuotesAreText : "");
      }
      ::csv_set_opts(&parser_, 0);
      take(1);
      ::csv_set_opts(&parser_, kStrict);
    }
  }

  // `paste` and "\t".join() quote nothing, so a cell that starts with a quote runs on to the next
  // quote. Each of its lines then has the tabs of a whole row.
  void check_swallows_no_rows(const Cells& cells) const {
    if (separator_ != '\t' || names_.size() < 2) return;
    const std::string joined = fmt::to_string(fmt::join(cells, "\t"));
    if (joined.find('\n') == std::string::npos) return;
    std::istringstream lines(joined);
    for (std::string line; std::getline(lines, line);) {
      if (!trim(line).empty() && std::ranges::count(line, '\t') != std::ssize(names_) - 1) return;
    }
    fail<InvalidArgument>(
        "line {}: a quoted cell holds what may be whole rows; save the table as CSV, or{}",
        row_line_, kIfQuotesAreText.substr(1));
  }

  void end_row(std::deque<InputRow>& rows) {
    const Cells cells = std::exchange(cells_, {});
    const bool has_quote = std::exchange(row_has_quote_, false);
    const bool starts_file = std::exchange(row_starts_file_, false);
    row_ended_ = false;
    row_bytes_ = 0;
    // A table of one column has "" for an empty prompt.
    const bool is_empty_prompt = has_quote && names_.size() == 1;
    const auto is_empty = [](const auto& cell) { return trim(cell).empty(); };
    if (!is_empty_prompt && std::ranges::all_of(cells, is_empty)) return;
    if (cells == names_ && (starts_file || names_.size() > 1)) return;
    if (std::exchange(skips_hint_, false)) return;
    InputRow row{.index = row_count_, .line = row_line_, .format = InputFormat::kCsv};
    if (!header_) {
      header_.emplace(cells, prompt_key_);
      names_ = cells;
      return;
    }
    if (has_quote) check_swallows_no_rows(cells);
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
  char separator_;
  Cells names_;
  std::optional<TableHeader> header_;
  LineCounter lines_;
  Cells cells_;
  bool row_ended_ = false;
  bool row_has_quote_ = false;
  bool row_starts_file_ = false;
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
  bool names_prompt = false;
  bool has_spaced_comma = false;
  bool has_phrase = false;
  for (size_t at = 0, end = 0; at < names.size(); at = end + 1) {
    end = std::min(names.find_first_of(kSeparators, at), names.size());
    const std::string_view name = std::string_view(names).substr(at, end - at);
    if (name.empty()) continue;
    names_prompt |= protocol::is_prompt_key(trim(name));
    has_spaced_comma |= name[0] == ' ';
    has_phrase |= std::ranges::count(trim(name), ' ') > 1 || name.find(": ") != name.npos;
    are_names = are_names && kLetters.find(name[0]) != std::string_view::npos &&
                name.find_first_not_of(kInNames) == std::string_view::npos;
    ++count;
  }
  // Such as "Write a haiku about email, messages, and calls".
  const bool is_sentence = has_spaced_comma && has_phrase;
  return is_separator_hint(line) || (names_prompt && !is_sentence) || (are_names && count > 1);
}

}  // namespace lockstep::cli
