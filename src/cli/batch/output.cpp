#include "cli/batch/output.h"

#include "base/error.h"
#include "cli/batch/output_file.h"
#include "cli/batch/parquet_output.h"

namespace lockstep::cli {
namespace {

class StreamOutput final : public Output {
 public:
  explicit StreamOutput(const std::string& path) : stream_(path, keep_waiting) {}

  void begin(const Poll& poll) override { poll_ = poll; }
  void write(std::string_view text, RowDigest /*digest*/) override { stream_.write(text, poll_); }

 private:
  Stream stream_;
  Poll poll_ = keep_waiting;
};

}  // namespace

std::unique_ptr<Output> open_output(const GenerateOptions& options) {
  const std::string path = options.output.value_or("-");
  if (wants_parquet(path, options.resume)) {
    return open_parquet_output(path, options.resume, options.overwrite);
  }
  if (!is_stream(path))
    return std::make_unique<OutputFile>(path, options.resume, options.overwrite);
  if (options.resume) fail<InvalidArgument>("--resume needs a regular file after -o");
  return std::make_unique<StreamOutput>(path);
}

}  // namespace lockstep::cli
