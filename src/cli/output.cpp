#include "cli/output.h"

#include <fcntl.h>

#include <filesystem>

#include "base/error.h"
#include "base/fd.h"
#include "base/io.h"
#include "cli/output_file.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

// Reopening one of our own descriptors by name would lose its offset, and empty a file behind it.
std::optional<int> own_descriptor(const std::string& path) {
  if (path == "-" || path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  return std::nullopt;
}

bool is_stream(const std::string& path) {
  std::error_code ignored;
  return own_descriptor(path) || fs::is_other(path, ignored);
}

class StreamOutput final : public Output {
 public:
  explicit StreamOutput(const std::string& path) : name_(path == "-" ? "standard output" : path) {
    const std::optional<int> own = own_descriptor(path);
    file_.reset(own ? ::fcntl(*own, F_DUPFD_CLOEXEC, 0)
                    : ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!file_) fail_errno<InvalidArgument>("cannot write {}", name_);
  }

  void write(std::string_view text, uint64_t /*row_digest*/) override {
    write_all(file_.get(), text, name_);
  }

 private:
  std::string name_;
  Fd file_;
};

void check_writable(const std::string& path) {
  if (is_stream(path)) return;
  std::error_code ignored;
  if (fs::path(path).filename().empty() || fs::is_directory(path, ignored)) {
    fail<InvalidArgument>("cannot write \"{}\": it is not the name of a file", path);
  }
  const bool is_new = ::access(path.c_str(), F_OK) != 0 && errno == ENOENT;
  const fs::path needed = is_new ? fs::absolute(path).parent_path() : fs::path(path);
  if (::access(needed.c_str(), W_OK) != 0) fail_errno<InvalidArgument>("cannot write {}", path);
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  if (fs::exists(a, ignored)) return fs::is_regular_file(a) && fs::equivalent(a, b, ignored);
  return fs::weakly_canonical(fs::absolute(a), ignored) ==
         fs::weakly_canonical(fs::absolute(b), ignored);
}

// Each file may have one role. Standard input and output count if they are redirected to files.
void check_distinct(const GenerateOptions& options, const std::string& output, bool has_side_file) {
  std::vector<std::pair<const char*, std::string>> roles;
  if (options.input) {
    roles.emplace_back("the input", *options.input == "-" ? "/dev/stdin" : *options.input);
  }
  roles.emplace_back("the output", output == "-" ? "/dev/stdout" : output);
  if (has_side_file) roles.emplace_back("the side file", side_file_path(output));
  if (options.stats && !is_stream(*options.stats)) roles.emplace_back("--stats", *options.stats);

  for (size_t later = 1; later < roles.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      if (is_same_file(roles[earlier].second, roles[later].second)) {
        fail<InvalidArgument>("{} cannot be both {} and {}", roles[earlier].second,
                              roles[earlier].first, roles[later].first);
      }
    }
  }
}

}  // namespace

std::unique_ptr<Output> open_output(const GenerateOptions& options) {
  const std::string path = options.output.value_or("-");
  const bool to_file = !is_stream(path);
  check_writable(path);
  if (to_file) check_writable(side_file_path(path));
  if (options.stats) check_writable(*options.stats);
  check_distinct(options, path, to_file);

  if (to_file) return open_output_file(path, options.resume, options.overwrite);
  if (options.resume) fail<InvalidArgument>("--resume needs a regular file after -o");
  return std::make_unique<StreamOutput>(path);
}

void write_report(const std::string& path, std::string_view text) {
  StreamOutput(path).write(text, 0);
}

}  // namespace lockstep::cli
