#include "base/os/file_stamp.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <functional>

#include "base/os/fd.h"
#include "base/os/io.h"
#include "support/expect_error.h"
#include "support/temp_dir.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

class FileStampTest : public testing::Test {
 protected:
  FileStampTest() { dir_.write("file", "old"); }

  Fd open(int flags) const { return Fd(::open(path_.c_str(), flags | O_CLOEXEC)); }

  TempDir dir_;
  fs::path path_ = dir_.path() / "file";
};

TEST_F(FileStampTest, NoticesEveryKindOfChange) {
  const auto write_and_set_the_time_back = [&] {
    const auto time = fs::last_write_time(path_);
    dir_.write("file", "new");
    fs::last_write_time(path_, time);
  };
  const std::function<void()> changes[] = {
      [&] { dir_.write("file", "NEW"); }, write_and_set_the_time_back,
      [&] { replace_file(path_, "new"); }, [&] { fs::remove(path_); },
      [&] { dir_.write("file", "back"); }};
  for (const auto& change : changes) {
    FileStamps stamps;
    stamps.add(path_);
    stamps.check_unchanged();
    change();
    EXPECT_ERROR(stamps.check_unchanged(), ModelError, "file changed while it was being read");
  }
}

TEST_F(FileStampTest, AnOpenFileKeepsItsContentWhenItIsReplaced) {
  const Fd file = open(O_RDWR);
  const FileStamp before = FileStamp::of(file.get(), path_);
  before.settle();
  replace_file(path_, "new");
  EXPECT_TRUE(FileStamp::of(file.get(), path_).has_same_content(before));
  write_all(file.get(), "x", path_);
  EXPECT_FALSE(FileStamp::of(file.get(), path_).has_same_content(before));
}

TEST_F(FileStampTest, ALeaseHoldsWritersOffAndNoticesAnEarlierOne) {
  const Fd reader = open(O_RDONLY);
  {
    const ReadLease lease(reader.get());
    if (::fcntl(reader.get(), F_GETLEASE) != F_RDLCK) GTEST_SKIP() << "no leases in " << path_;
    EXPECT_FALSE(open(O_WRONLY | O_NONBLOCK));
  }
  FileStamps stamps;
  stamps.add(path_);
  const Fd writer = open(O_WRONLY | O_NONBLOCK);
  EXPECT_ERROR(stamps.check_unchanged(), ModelError, "file was open for writing");
}

}  // namespace
}  // namespace lockstep
