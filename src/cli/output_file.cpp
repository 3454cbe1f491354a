#include "cli/output_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "base/error.h"
#include "base/fd.h"
#include "base/io.h"
#include "cli/result_format.h"

namespace lockstep::cli {
namespace {

// For reading too: a file that we cannot read must not pass for an empty one.
constexpr int kOpenFlags = O_RDWR | O_APPEND | O_CLOEXEC;

std::string format_digest(uint64_t digest) { return fmt::format("{:016x}", digest); }

/// Reads the lines of a file that are whole.
class WholeLines {
 public:
  explicit WholeLines(const std::string& path) : path_(path), file_(path, std::ios::binary) {}

  std::optional<std::string> next() {
    std::string line;
    std::getline(file_, line);
    if (file_.bad()) fail_errno<InvalidArgument>("cannot read {}", path_);
    // After a power cut, a file may have zeros where its last writes should be.
    if (!file_.good() || line.find('\0') != std::string::npos) return std::nullopt;
    return line;
  }

 private:
  std::string path_;
  std::ifstream file_;
};

class OutputFile final : public Output {
 public:
  OutputFile(const std::string& path, bool resume, bool overwrite)
      : path_(path), side_path_(side_file_path(path)), file_(::open(path.c_str(), kOpenFlags)) {
    if (!file_ && errno == ENOENT) return;
    if (!file_) fail_errno<InvalidArgument>("cannot open {}", path_);
    lock();
    if (resume) {
      read_manifest();
    } else if (!overwrite) {
      fail<InvalidArgument>(
          "{} exists; pass --resume to go on with it or --overwrite to replace it", path_);
    }
  }

  const Json* resumed_manifest() const override { return resumed_ ? &*resumed_ : nullptr; }
  bool is_resumable() const override { return true; }
  void set_manifest(const Json& manifest) override { manifest_ = manifest; }

  RowCounts skip_done_rows(Input& input) override {
    RowCounts done;
    if (!resumed_) return done;
    WholeLines rows(path_);
    WholeLines digests(side_path_);
    kept_side_bytes_ = std::ssize(digests.next().value()) + 1;
    while (const std::optional<std::string> row = rows.next()) {
      const RowKind kind = classify_row(*row, done.rows);
      if (kind == RowKind::kForeign) {
        fail<InvalidArgument>("cannot resume {}: its line {} is not row {} of a job", path_,
                              done.rows + 1, done.rows);
      }
      const std::optional<std::string> digest = digests.next();
      if (!digest) break;
      check_next_row(input, *digest);
      ++done.rows;
      done.failed += kind == RowKind::kError ? 1 : 0;
      kept_bytes_ += std::ssize(*row) + 1;
      kept_side_bytes_ += std::ssize(*digest) + 1;
    }
    return done;
  }

  void begin() override {
    if (!file_) {
      file_.reset(::open(path_.c_str(), kOpenFlags | O_CREAT, 0666));
      if (!file_) fail_errno<InvalidArgument>("cannot create {}", path_);
      lock();
      if (::lseek(file_.get(), 0, SEEK_END) > 0) {
        fail<InvalidArgument>("another program wrote {} while the model was loading", path_);
      }
    }
    side_file_.reset(::open(side_path_.c_str(), kOpenFlags | O_CREAT, 0666));
    if (!side_file_) fail_errno<InvalidArgument>("cannot create {}", side_path_);
    // In this order, so that old rows never stand beside a new manifest.
    cut(file_, kept_bytes_, path_);
    cut(side_file_, kept_side_bytes_, side_path_);
    if (!resumed_) {
      write_all(side_file_.get(), manifest_.dump() + '\n', side_path_);
      finish();
    }
  }

  void write(std::string_view text, uint64_t row_digest) override {
    try {
      write_all(side_file_.get(), format_digest(row_digest) + '\n', side_path_);
      write_all(file_.get(), text, path_);
    } catch (const Error& error) {
      fail("{}; once that is mended, --resume goes on", error.what());
    }
  }

  void finish() override {
    if (::fdatasync(side_file_.get()) != 0 || ::fdatasync(file_.get()) != 0) {
      fail_errno("cannot write {}", path_);
    }
  }

 private:
  void lock() const {
    if (::flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      fail<InvalidArgument>("another job is writing {}", path_);
    }
  }

  void read_manifest() {
    const std::optional<std::string> line = WholeLines(side_path_).next();
    if (!line && ::lseek(file_.get(), 0, SEEK_END) == 0) return;  // That job never got going.
    try {
      resumed_ = Json::parse(line.value_or(""));
      resumed_->at("format_version");
    } catch (const InvalidArgument&) {
      fail<InvalidArgument>("cannot resume {}: its side file {} is missing or damaged", path_,
                            side_path_);
    }
  }

  void check_next_row(Input& input, const std::string& digest) const {
    const std::optional<InputRow> row = input.wait_for_row();
    if (!row) fail<InvalidArgument>("cannot resume {}: it has more rows than the input", path_);
    if (format_digest(row->digest()) != digest) {
      fail<InvalidArgument>("cannot resume {}: {} of the input is not what it was", path_,
                            row->place());
    }
  }

  static void cut(const Fd& file, int64_t size, const std::string& path) {
    if (::ftruncate(file.get(), size) != 0) fail_errno("cannot write {}", path);
  }

  std::string path_;
  std::string side_path_;
  Fd file_;
  Fd side_file_;
  Json manifest_;
  std::optional<Json> resumed_;
  int64_t kept_bytes_ = 0;
  int64_t kept_side_bytes_ = 0;
};

}  // namespace

std::string side_file_path(const std::string& output_path) { return output_path + ".resume"; }

std::unique_ptr<Output> open_output_file(const std::string& path, bool resume, bool overwrite) {
  return std::make_unique<OutputFile>(path, resume, overwrite);
}

}  // namespace lockstep::cli
