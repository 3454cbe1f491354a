#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lockstep {

/// A whole file, or nothing if it doesn't exist. Throws Error if it cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// The folder above the bin/ or lib/ that holds this code, in a build tree or an installation.
std::filesystem::path install_prefix();

}  // namespace lockstep
