#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep {

/// A kind of file that we write whole, and that replaces only an earlier one of its kind. So a slip
/// in its path cannot destroy a prompt file, a model's file, another output or a device.
struct ReportKind {
  std::string_view name;   ///< "a trace"
  std::string_view start;  ///< The first bytes of every such file.

  /// Throws InvalidArgument unless `path` is absent, empty or of this kind.
  void check_replaceable(const std::filesystem::path& path) const;
  /// Checks that, and writes in place, so that links stay links. Throws Error.
  void write(const std::filesystem::path& path, std::string_view content) const;
};

}  // namespace lockstep
