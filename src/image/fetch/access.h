#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "lockstep/options.h"
#include "weights/hub/http.h"

namespace lockstep::image {

/// Where a request's images may come from. Data sets are written by strangers, so by default a
/// reference reaches neither the host's other files nor its private network.
class Access {
 public:
  /// Images must be in the request itself.
  static Access inline_only() { return {}; }
  /// The working directory of this moment, and what the options allow.
  explicit Access(const EngineOptions& options);

  bool is_inline_only() const { return is_inline_only_; }
  /// These throw InvalidArgument, which names the option that would allow it.
  void check_path(const std::string& path) const;
  void check_connection(const weights::Connection& connection) const;

 private:
  Access() = default;

  bool is_inline_only_ = true;
  std::vector<std::filesystem::path> folders_;  // Without links.
  std::vector<std::string> hosts_;
};

/// Throws InvalidArgument for an allowed folder that doesn't exist, or a host that is none.
void check_access_options(const EngineOptions& options);

}  // namespace lockstep::image
