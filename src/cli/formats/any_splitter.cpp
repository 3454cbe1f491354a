#include <filesystem>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/formats/splitter.h"

namespace lockstep::cli {
namespace {

using namespace std::string_view_literals;

// The start of a longer first line tells as much as all of it.
constexpr size_t kMaxHeadBytes = 1 << 20;

// ".csv" for "Rows.CSV.gz".
std::string format_extension(const std::string& file_name) {
  const std::filesystem::path path = lower_case(file_name);
  const std::string last = path.extension();
  const bool is_compressed = last == ".gz" || last == ".zst" || last == ".zstd";
  return is_compressed ? path.stem().extension().string() : last;
}

// From the first line that is not blank.
std::string_view skip_blank_lines(std::string_view text) {
  while (!text.empty() && (is_space(text[0]) || text.starts_with(kByteOrderMark))) {
    text.remove_prefix(is_space(text[0]) ? 1 : kByteOrderMark.size());
  }
  return text;
}

void refuse_other_encodings(std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\xFF\xFE\0\0"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
      {"\0\0\xFE\xFF"sv, "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
      {"\xFF\xFE", "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
      {"\xFE\xFF", "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
      {"\xFD\x37zXZ", "compressed with xz; pipe it through xzcat into `-i -`"},
      {"BZh91AY", "compressed with bzip2; pipe it through bzcat into `-i -`"},
      {"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"},
      {kParquetSignature, "Parquet, which must be a plain file, and not piped or compressed"},
  };
  for (const auto& [signature, kind] : kSignatures) {
    if (start.starts_with(signature)) fail<InvalidArgument>("it is {}", kind);
  }
  // Only the very start, so that a stray NUL later in the first row fails that row alone.
  if (start.substr(0, 8).find('\0') != std::string_view::npos) {
    fail<InvalidArgument>("it is UTF-16 or binary, not UTF-8 text");
  }
}

// "[INST] Hello" and "[1, 2]" are not the start of a file of rows.
bool starts_document(std::string_view line, const std::string& extension) {
  const std::string_view rest = trim(line.substr(1));
  if (extension == ".json") return line[0] != '{' || "{[,"sv.find(line.back()) != line.npos;
  if (line[0] == '[') return rest.empty() || rest[0] == '{' || rest[0] == '"' || rest == "]";
  return line == "{";
}

InputFormat settle_format(InputFormat format, const std::string& extension, std::string_view line,
                          bool has_prompt_key) {
  if (line.empty()) return format == InputFormat::kJsonl ? format : InputFormat::kAuto;
  if (format == InputFormat::kJsonl) return starts_document(line, "") ? InputFormat::kJson : format;
  if (format != InputFormat::kAuto) return format;

  if (extension == ".csv") return InputFormat::kCsv;
  if (extension == ".tsv" || extension == ".tab") return InputFormat::kTsv;
  if (starts_document(line, extension)) return InputFormat::kJson;
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    return InputFormat::kJsonl;
  }
  // In a .txt file, "{name} is" is likelier to be a prompt than a broken row.
  const bool has_key = trim(line.substr(1)).starts_with('"');
  if (line[0] == '{' && (has_key || extension != ".txt")) return InputFormat::kJsonl;
  if (extension == ".parquet") fail<InvalidArgument>("it does not start as a Parquet file does");
  const bool is_table = has_prompt_key || (extension != ".txt" && looks_like_header(line));
  return is_table ? InputFormat::kCsv : InputFormat::kAuto;
}

/// Holds back the file's head until its first line is there.
class AnySplitter final : public Splitter {
 public:
  AnySplitter(const std::string& file_name, InputFormat format, std::string prompt_key)
      : extension_(format_extension(file_name)),
        format_(format),
        prompt_key_(std::move(prompt_key)) {}

  void feed(std::string_view bytes, std::deque<InputRow>& rows) override {
    if (chosen_) return chosen_->feed(bytes, rows);
    head_ += bytes;
    const bool has_line = skip_blank_lines(head_).find_first_of("\r\n") != std::string_view::npos;
    if (has_line || head_.size() >= kMaxHeadBytes) choose(rows);
  }

  void finish(std::deque<InputRow>& rows) override {
    if (!chosen_) choose(rows);
    chosen_->finish(rows);
  }

 private:
  void choose(std::deque<InputRow>& rows) {
    const std::string head = std::exchange(head_, {});
    std::string_view line = skip_blank_lines(head);
    line = line.substr(0, line.find_first_of("\r\n"));
    refuse_other_encodings(line);
    const InputFormat format = settle_format(format_, extension_, trim(line), !prompt_key_.empty());
    if (format == InputFormat::kCsv || format == InputFormat::kTsv ||
        format == InputFormat::kUnquotedTsv) {
      chosen_ = table_splitter(line, format, prompt_key_);
    } else {
      chosen_ = format == InputFormat::kJson ? json_splitter() : line_splitter(format);
    }
    chosen_->feed(head, rows);
  }

  std::string extension_;
  InputFormat format_;
  std::string prompt_key_;
  std::string head_;
  std::unique_ptr<Splitter> chosen_;
};

}  // namespace

std::unique_ptr<Splitter> any_splitter(const std::string& file_name, InputFormat format,
                                       const std::string& prompt_key) {
  return std::make_unique<AnySplitter>(file_name, format, prompt_key);
}

}  // namespace lockstep::cli
