#include "cli/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "base/ascii.h"
#include "base/error.h"
#include "base/hash.h"

namespace lockstep::cli {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kBom = "\xEF\xBB\xBF";

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\f\v"), text.size()));
}

std::string lower_case_extension(const std::string& file_name) {
  return lower_case(std::filesystem::path(file_name).extension().string());
}

void refuse_other_encodings(const std::string& file_name, std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\xFF\xFE\0\0"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
      {"\0\0\xFE\xFF"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
      {"\xFF\xFE", "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
      {"\xFE\xFF", "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
      {"\x1F\x8B", "compressed with gzip; pipe it through zcat into `-i -`"},
  };
  for (const auto& [signature, kind] : kSignatures) {
    if (start.starts_with(signature)) fail<InvalidArgument>("{} is {}", file_name, kind);
  }
  // Only the very start, so that a stray NUL later in the first row fails that row alone.
  if (start.substr(0, 8).find('\0') != std::string_view::npos) {
    fail<InvalidArgument>("{} is UTF-16 or binary, not UTF-8 text", file_name);
  }
}

// "[INST] Hello" and "[1, 2]" are not the start of a file of rows.
void refuse_json_document(const std::string& file_name, std::string_view start) {
  const std::string_view rest = skip_spaces(start.substr(1));
  if (start[0] == '[' && (rest.empty() || rest[0] == '{' || rest[0] == '"' || rest == "]")) {
    fail<InvalidArgument>("{} is a JSON array, not JSON Lines; convert it with `jq -c '.[]'`",
                          file_name);
  }
  if (start[0] == '{' && rest.empty()) {
    fail<InvalidArgument>("{} spreads a JSON object over several lines; join them with `jq -c .`",
                          file_name);
  }
}

InputFormat settle_format(const std::string& file_name, InputFormat format,
                          std::string_view first_row) {
  refuse_other_encodings(file_name, first_row);
  if (format == InputFormat::kText) return format;
  const std::string_view start = skip_spaces(first_row);
  refuse_json_document(file_name, start);

  const std::string extension = lower_case_extension(file_name);
  if (format == InputFormat::kJsonl || extension == ".jsonl" || extension == ".ndjson" ||
      extension == ".json") {
    return InputFormat::kJsonl;
  }
  if (extension == ".csv" || extension == ".tsv" || extension == ".parquet") {
    fail<InvalidArgument>(
        "{} is a table; convert it to JSON Lines, or pass --input-format text if each whole line "
        "is a prompt",
        file_name);
  }
  // In a .txt file, "{name} is" is likelier to be a prompt than a broken row.
  const bool has_key = skip_spaces(start.substr(1)).starts_with('"');
  return start[0] == '{' && (has_key || extension != ".txt") ? InputFormat::kJsonl : format;
}

}  // namespace

std::string InputRow::place() const {
  return line > 0 ? fmt::format("line {}", line) : fmt::format("prompt {}", index + 1);
}

uint64_t InputRow::digest() const {
  return hash_combine(hash_combine(hash_bytes(text).low, line), format == InputFormat::kJsonl);
}

void RowSplitter::feed(std::string_view bytes, std::deque<InputRow>& rows) {
  const auto is_line_end = [](char c) { return c == '\n' || c == '\r'; };
  while (!bytes.empty()) {
    if (std::exchange(after_cr_, false) && bytes.front() == '\n') bytes.remove_prefix(1);
    const size_t length = std::ranges::find_if(bytes, is_line_end) - bytes.begin();
    const size_t room = kBom.size() + kMaxRowBytes + 1 - line_.size();
    line_ += bytes.substr(0, std::min(length, room));
    if (length == bytes.size()) return;
    after_cr_ = bytes[length] == '\r';
    bytes.remove_prefix(length + 1);
    end_line(rows);
  }
}

void RowSplitter::end_line(std::deque<InputRow>& rows) {
  std::string text = std::exchange(line_, {});
  ++line_count_;
  if (text.starts_with(kBom)) text.erase(0, kBom.size());  // On any line, for files joined by cat.
  // An overlong line never counts as blank: what was cut off may not be.
  if (text.size() > kMaxRowBytes) text.replace(kMaxRowBytes, std::string::npos, "?");
  if (skip_spaces(text).empty()) return;
  if (row_count_ == 0) format_ = settle_format(file_name_, format_, text);
  rows.push_back({row_count_++, line_count_, std::move(text), format_});
}

Input::Input(const std::vector<std::string>& prompts)
    : name_("the command line"), splitter_(name_, InputFormat::kText), ended_(true) {
  for (const std::string& prompt : prompts) rows_.push_back({std::ssize(rows_), 0, prompt});
  const std::deque<InputRow> rows = rows_;
  summary_ = summarize();
  rows_ = rows;
}

Input::Input(const std::string& path, InputFormat format)
    : name_(path == "-" ? "standard input" : path),
      file_(path == "-" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                        : ::open(path.c_str(), O_RDONLY | O_CLOEXEC)),
      splitter_(name_, format) {
  struct stat status{};
  if (!file_ || ::fstat(file_.get(), &status) != 0) {
    fail_errno<InvalidArgument>("cannot open {}", name_);
  }
  if (S_ISDIR(status.st_mode)) fail<InvalidArgument>("{} is a folder, not an input file", name_);
  if (!S_ISREG(status.st_mode)) return;

  const off_t start = ::lseek(file_.get(), 0, SEEK_CUR);
  summary_ = summarize();
  ::lseek(file_.get(), start, SEEK_SET);
  splitter_ = RowSplitter(name_, format);
  ended_ = false;
}

InputSummary Input::summarize() {
  InputSummary summary;
  while (const std::optional<InputRow> row = wait_for_row()) {
    ++summary.rows;
    summary.digest = hash_combine(summary.digest, row->digest());
  }
  return summary;
}

std::optional<InputRow> Input::pop() {
  if (rows_.empty()) return std::nullopt;
  InputRow row = std::move(rows_.front());
  rows_.pop_front();
  return row;
}

std::optional<InputRow> Input::wait_for_row() {
  while (descriptor_to_poll() >= 0) {
    pollfd readable{file_.get(), POLLIN, 0};
    ::poll(&readable, 1, -1);
    read_more();
  }
  return pop();
}

void Input::read_more() {
  char buffer[1 << 16];
  const ssize_t count = ::read(file_.get(), buffer, sizeof buffer);
  if (count > 0) {
    splitter_.feed({buffer, static_cast<size_t>(count)}, rows_);
  } else if (count == 0) {
    splitter_.finish(rows_);
    ended_ = true;
  } else if (errno != EINTR && errno != EAGAIN) {
    fail_errno<InvalidArgument>("cannot read {}", name_);
  }
}

}  // namespace lockstep::cli
