#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

/// Where the build keeps some of the tests' plugins, such as "platforms". A path that was compiled
/// in would keep checkouts from sharing their objects in ccache.
inline std::string plugin_folder(const std::string& name) {
  return std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / "tests" / name;
}

}  // namespace lockstep
