#include "cli/batch/parquet_output.h"

#include <fcntl.h>

#include <filesystem>

#include "base/ascii.h"
#include "base/error.h"
#include "base/os/io.h"
#include "cli/batch/output_file.h"
#include "cli/formats/parquet_filter.h"
#include "fields/request_fields.h"

namespace lockstep::cli {
namespace {

class ParquetOutput final : public OutputFile {
 public:
  ParquetOutput(const std::string& path, bool resume, bool overwrite)
      : OutputFile(parquet_rows_path(path), resume, overwrite),
        name_(path),
        path_(std::filesystem::weakly_canonical(path)) {
    if (std::filesystem::exists(path_) && !overwrite && resumed_manifest() == nullptr) {
      fail<InvalidArgument>("{} exists; pass --overwrite to replace it", path);
    }
    const Fd nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
    under_key(name_, [&] { ParquetFilter("check", nothing.get(), nothing.get()).wait(); });
  }

  void begin(const Poll& poll) override {
    OutputFile::begin(poll);
    // An earlier job's table must not pass for this one's.
    if (resumed_manifest() == nullptr) std::filesystem::remove(path_);
  }

  void complete() override {
    const std::string rows_path = parquet_rows_path(name_);
    const Fd rows(::open(rows_path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!rows) fail_errno("cannot open {}", rows_path);
    Draft table(path_);
    try {
      if (!ParquetFilter("write", rows.get(), table.descriptor()).wait()) return;
    } catch (const InvalidArgument& error) {
      fail("cannot write {}: {}; once that is mended, --resume goes on", name_, error.what());
    }
    table.commit();
  }

 private:
  std::string name_;
  std::filesystem::path path_;  // Past any link.
};

// Version 0.1.0 wrote JSON Lines under any name.
bool holds_json_lines(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return file && std::filesystem::exists(side_file_path(path)) && !is_parquet(file.get(), path);
}

}  // namespace

bool wants_parquet(const std::string& path, bool resume) {
  return lower_case(path).ends_with(".parquet") && !(resume && holds_json_lines(path));
}

std::string parquet_rows_path(const std::string& path) { return path + ".jsonl"; }

std::unique_ptr<Output> open_parquet_output(const std::string& path, bool resume, bool overwrite) {
  return std::make_unique<ParquetOutput>(path, resume, overwrite);
}

}  // namespace lockstep::cli
