#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

/// System calls made whole: they go on after a signal or a partial transfer, and throw an Error
/// that names `path`.
namespace lockstep {

/// Returns the number of bytes read, which is short only at the end of the file.
size_t read_at(int fd, int64_t offset, std::span<std::byte> out, const std::filesystem::path& path);

void write_all(int fd, std::string_view bytes, const std::filesystem::path& path);

/// A reader sees the old content or the new, also after a crash.
void replace_file(const std::filesystem::path& path, std::string_view content);

}  // namespace lockstep
