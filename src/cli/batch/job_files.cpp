#include "cli/batch/job_files.h"

#include <unistd.h>

#include "base/error.h"
#include "cli/batch/output_file.h"
#include "cli/batch/parquet_output.h"
#include "cli/common/stream.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

void check_writable(const std::string& path) {
  std::error_code ignored;
  if (fs::path(path).filename().empty() || fs::is_directory(path, ignored)) {
    fail<InvalidArgument>("cannot write \"{}\": it is not the name of a file", path);
  }
  if (is_stream(path)) fail<InvalidArgument>("cannot write {}: it is not a regular file", path);
  const bool is_new = ::access(path.c_str(), F_OK) != 0 && errno == ENOENT;
  const fs::path needed = is_new ? fs::absolute(path).parent_path() : fs::path(path);
  if (::access(needed.c_str(), W_OK) != 0) fail_errno<InvalidArgument>("cannot write {}", path);
}

// Where a new file would be made: a link may lead to one that does not exist yet.
fs::path place_of(const fs::path& name) {
  constexpr int kMaxLinks = 40;
  std::error_code ignored;
  fs::path path = fs::absolute(name, ignored);
  for (int links = 0; links < kMaxLinks && fs::is_symlink(path, ignored); ++links) {
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return fs::weakly_canonical(path, ignored);
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  if (fs::exists(a, ignored)) return fs::is_regular_file(a) && fs::equivalent(a, b, ignored);
  return place_of(a) == place_of(b);
}

}  // namespace

// The standard streams count if they are redirected to files, and may share one as with 2>&1.
JobFiles::JobFiles(const GenerateOptions& options, const EngineOptions& engine) {
  const std::string output = options.output.value_or("-");
  if (own_descriptor(output) == STDOUT_FILENO) {
    written_.push_back({"the output", "/dev/stdout"});
  } else if (options.stats && own_descriptor(*options.stats) == STDOUT_FILENO) {
    written_.push_back({"--stats", "/dev/stdout"});
  }
  written_.push_back({"standard error", "/dev/stderr"});
  add_output(output, options.resume);
  const bool has_stats_file = options.stats && !is_stream(*options.stats);
  if (has_stats_file) add_written("--stats", *options.stats);
  if (const std::string& trace = engine.trace; !trace.empty()) {
    check_free({"--trace", trace});
    written_.push_back({"--trace", trace});
  }

  if (options.input) {
    check_free({"the input", *options.input == "-" ? "/dev/stdin" : *options.input});
  }
  for (const std::string& image : options.defaults.images) {
    if (::access(image.c_str(), F_OK) == 0) check_free({"an image", image});
  }
  if (::access(engine.chat_template.c_str(), F_OK) == 0) {
    check_free({"the chat template", engine.chat_template});
  }
  if (has_stats_file) kStatsFile.check_replaceable(*options.stats);
}

void JobFiles::check_spared(const std::vector<fs::path>& model_files) const {
  for (const fs::path& path : model_files) check_free({"a file of the model", path});
}

void JobFiles::add_output(const std::string& path, bool resume) {
  const bool is_table = wants_parquet(path, resume);
  if (is_stream(path) && !is_table) return;
  const std::string rows = is_table ? parquet_rows_path(path) : path;
  add_written("the output", path);
  if (is_table) add_written("the output's rows", rows);
  add_written("the side file", side_file_path(rows));
}

void JobFiles::add_written(const char* role, const std::string& path) {
  check_writable(path);
  check_free({role, path});
  written_.push_back({role, path});
}

void JobFiles::check_free(const Role& role) const {
  for (const Role& other : written_) {
    if (!is_same_file(role.path, other.path)) continue;
    fail<InvalidArgument>("{} cannot be both {} and {}", role.path, role.name, other.name);
  }
}

}  // namespace lockstep::cli
