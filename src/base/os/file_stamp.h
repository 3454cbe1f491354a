#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>

/// Tells whether files stayed as they were while they were read: stamp them, read, and compare.
namespace lockstep {

/// Which file a name leads to, and when it last changed. Its functions throw Error.
struct FileStamp {
  /// Follows links. Nothing if there is no such file.
  static std::optional<FileStamp> of(const std::filesystem::path& path);
  /// Of an open file. `path` is for the message.
  static FileStamp of(int fd, const std::filesystem::path& path);

  /// Call it between stamping and reading. File times advance in ticks, so a write could hide in
  /// the tick of the last one; this waits a few milliseconds if that tick may not be over.
  void settle() const;
  /// For two stamps of one open file, which still reads the same once it is renamed or replaced.
  bool has_same_content(const FileStamp& other) const {
    return size == other.size && written_ns == other.written_ns;
  }
  bool operator==(const FileStamp&) const = default;

  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t size = 0;
  int64_t written_ns = 0;
  int64_t changed_ns = 0;  ///< No program can set it back.
};

/// Files that are read as one whole.
class FileStamps {
 public:
  using Stamps = std::map<std::filesystem::path, std::optional<FileStamp>>;

  /// Stamps and settles a file before it is first read. One that is absent must stay absent.
  void add(const std::filesystem::path& path);
  const Stamps& stamps() const { return stamps_; }

  /// Throws ModelError, naming the file, if one has been written, replaced, made or removed since
  /// it was added, or if a program has it open for writing, and so may be halfway through it.
  void check_unchanged() const;

 private:
  Stamps stamps_;
};

/// While it lives, a program that opens the file for writing waits, for 45 s at most by Linux's
/// default. Only the file's owner can take a lease, on a local file system; elsewhere it does
/// nothing. `fd` is open for reading alone, and outlives it.
class ReadLease {
 public:
  explicit ReadLease(int fd);
  ReadLease(const ReadLease&) = delete;
  ReadLease& operator=(const ReadLease&) = delete;
  ~ReadLease();

  /// Whether it came too late: the file was open for writing already.
  bool met_writer() const { return met_writer_; }

 private:
  int held_ = -1;
  bool met_writer_ = false;
};

}  // namespace lockstep
