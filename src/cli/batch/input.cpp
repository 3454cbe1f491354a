#include "cli/batch/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/hash.h"
#include "cli/formats/row_reader.h"
#include "fields/request_fields.h"

namespace lockstep::cli {

Input::Input(const std::vector<std::string>& prompts) : name_("the command line") {
  for (const std::string& prompt : prompts) rows_.push_back({std::ssize(rows_), 0, prompt});
  const std::deque<InputRow> rows = rows_;
  summarize();
  rows_ = rows;
}

Input::Input(const std::string& path, InputFormat format, const std::string& prompt_key)
    : name_(path == "-" ? "standard input" : path),
      path_(path == "-" ? std::nullopt : std::optional(path)),
      file_(path == "-" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                        : ::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  struct stat status{};
  if (!file_ || ::fstat(file_.get(), &status) != 0) {
    fail_errno<InvalidArgument>("cannot open {}", name_);
  }
  if (S_ISDIR(status.st_mode)) fail<InvalidArgument>("{} is a folder, not an input file", name_);
  const auto start_reading = [&] {
    const int fd = file_.get();
    reader_ = stamp_ && is_parquet(fd, name_)
                  ? under_key(name_, [&] { return RowReader::of_parquet(fd); })
                  : std::make_unique<RowReader>(fd, any_splitter(name_, format, prompt_key));
  };
  if (S_ISREG(status.st_mode)) {
    stamp_ = FileStamp::of(file_.get(), name_);
    stamp_->settle();
    const off_t start = ::lseek(file_.get(), 0, SEEK_CUR);
    start_reading();
    summarize();
    ::lseek(file_.get(), start, SEEK_SET);
  }
  start_reading();
}

Input::~Input() = default;

void Input::summarize() {
  while (wait_for_row()) {
  }
  summary_ = std::exchange(popped_, {});
}

std::optional<InputRow> Input::pop() {
  if (rows_.empty()) return std::nullopt;
  InputRow row = std::move(rows_.front());
  rows_.pop_front();
  popped_ = {popped_.rows + 1, hash_combine(popped_.digest, row.digest())};
  take_rows();
  return row;
}

std::optional<InputRow> Input::wait_for_row() {
  while (descriptor_to_poll() >= 0) {
    pollfd readable{descriptor_to_poll(), POLLIN, 0};
    ::poll(&readable, 1, -1);
    read_more();
  }
  return pop();
}

int Input::descriptor_to_poll() const {
  return reader_ && rows_.empty() ? reader_->descriptor() : -1;
}

// The check comes after the read, so no row is made of a changed file's bytes.
void Input::read_more() {
  try {
    reader_->read_more();
  } catch (const InvalidArgument& error) {
    check_content();
    fail<InvalidArgument>("{}: {}", name_, error.what());
  }
  check_content();
  take_rows();
}

void Input::take_rows() {
  if (!reader_) return;
  under_key(name_, [&] { reader_->take(rows_); });
  if (reader_->ended()) reader_.reset();
}

void Input::check_content() const {
  if (!stamp_ || stamp_->has_same_content(FileStamp::of(file_.get(), name_))) return;
  fail<InvalidArgument>("{} changed while the job was reading it", name_);
}

void Input::check_unchanged() const {
  if (!stamp_) return;
  check_content();
  if (popped_ != summary_) fail<InvalidArgument>("{} changed while the job was reading it", name_);
  // A file that was only moved or deleted has been read whole, and no other passes for it.
  const std::optional<FileStamp> named = path_ ? FileStamp::of(*path_) : std::nullopt;
  if (named && (named->device != stamp_->device || named->inode != stamp_->inode)) {
    fail<InvalidArgument>("{} was replaced during the job, whose rows are the old file's", name_);
  }
}

}  // namespace lockstep::cli
