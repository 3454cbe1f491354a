#include "cli/batch/output_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "base/error.h"
#include "base/os/io.h"
#include "base/os/report_file.h"
#include "protocol/rows/result_format.h"

namespace lockstep::cli {
namespace {

// For reading too: a file that we cannot read must not pass for an empty one.
constexpr int kOpenFlags = O_RDWR | O_APPEND | O_CLOEXEC;

constexpr ReportKind kSideFile{"a job's side file", R"({"format_version":)"};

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

void cut(const Fd& file, int64_t size, const std::string& path) {
  if (::ftruncate(file.get(), size) != 0) fail_errno("cannot write {}", path);
}

}  // namespace

std::string side_file_path(const std::string& output_path) { return output_path + ".resume"; }

OutputFile::OutputFile(const std::string& path, bool resume, bool overwrite)
    : path_(path), side_path_(side_file_path(path)), file_(::open(path.c_str(), kOpenFlags)) {
  if (!file_ && errno != ENOENT) fail_errno<InvalidArgument>("cannot open {}", path_);
  if (!file_) {
    kSideFile.check_replaceable(side_path_);
    return;
  }
  lock();
  if (resume) {
    read_manifest();
  } else if (overwrite) {
    check_overwritable();
    // It may turn out to be a file of the model. Held open, it would look to the loader like one
    // that is being saved, and the job would be refused with that cause in place of the true one.
    replaced_ = FileStamp::of(file_.get(), path_);
    replaced_->settle();
    file_.reset();
  } else {
    fail<InvalidArgument>("{} exists; pass --resume to go on with it or --overwrite to replace it",
                          path_);
  }
}

RowCounts OutputFile::skip_done_rows(Input& input, const ImagesDigest& images_digest) {
  RowCounts done;
  if (!resumed_) return done;
  WholeLines rows(path_);
  WholeLines side_lines(side_path_);
  kept_side_bytes_ = std::ssize(side_lines.next().value()) + 1;
  while (const std::optional<std::string> row = rows.next()) {
    const protocol::RowKind kind = protocol::classify_row(*row, done.rows);
    if (kind == protocol::RowKind::kForeign) {
      fail<InvalidArgument>("cannot resume {}: its line {} is not row {} of a job", path_,
                            done.rows + 1, done.rows);
    }
    const std::optional<std::string> digests = side_lines.next();
    if (!digests) break;
    check_next_row(input, *digests, images_digest);
    ++done.rows;
    done.failed += kind == protocol::RowKind::kError ? 1 : 0;
    kept_bytes_ += std::ssize(*row) + 1;
    kept_side_bytes_ += std::ssize(*digests) + 1;
  }
  return done;
}

void OutputFile::begin(const Poll& /*poll*/) {
  if (!file_) {
    file_.reset(::open(path_.c_str(), kOpenFlags | O_CREAT, 0666));
    if (!file_) fail_errno<InvalidArgument>("cannot create {}", path_);
    lock();
    const FileStamp found = FileStamp::of(file_.get(), path_);
    if (found.size > 0 && !(replaced_ && replaced_->has_same_content(found))) {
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
    OutputFile::finish();
  }
}

void OutputFile::write(std::string_view text, RowDigest digest) {
  const std::string images = digest.images != 0 ? ' ' + format_digest(digest.images) : "";
  try {
    write_all(side_file_.get(), format_digest(digest.row) + images + '\n', side_path_);
    write_all(file_.get(), text, path_);
  } catch (const Error& error) {
    fail("{}; once that is mended, --resume goes on", error.what());
  }
}

void OutputFile::finish() {
  if (::fdatasync(side_file_.get()) != 0 || ::fdatasync(file_.get()) != 0) {
    fail_errno("cannot write {}", path_);
  }
}

void OutputFile::lock() const {
  if (::flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail<InvalidArgument>("another job is writing {}", path_);
  }
}

// A row that is yet to be read may name this file as its image.
void OutputFile::check_overwritable() const {
  std::string head(64, ' ');
  read_at(file_.get(), 0, std::as_writable_bytes(std::span(head)), path_);
  // Beside a job's rows it is a side file, however damaged.
  if (head[0] != '{') kSideFile.check_replaceable(side_path_);
  if (head[0] == '{' || head[0] == '\0' || head.find('\0') == std::string::npos) return;
  fail<InvalidArgument>("--overwrite replaces only text files, and {} is none", path_);
}

void OutputFile::read_manifest() {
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

void OutputFile::check_next_row(Input& input, std::string_view digests,
                                const ImagesDigest& images_digest) const {
  const std::optional<InputRow> row = input.wait_for_row();
  if (!row) fail<InvalidArgument>("cannot resume {}: it has more rows than the input", path_);
  const size_t space = digests.find(' ');
  if (format_digest(row->digest()) != digests.substr(0, space)) {
    fail<InvalidArgument>("cannot resume {}: {} of the input is not what it was", path_,
                          row->place());
  }
  if (space == std::string_view::npos) return;
  try {
    if (format_digest(images_digest(*row)) == digests.substr(space + 1)) return;
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("cannot resume {}: the images of {} cannot be checked: {}", path_,
                          row->place(), error.what());
  }
  fail<InvalidArgument>("cannot resume {}: an image of {} is not what it was", path_, row->place());
}

}  // namespace lockstep::cli
