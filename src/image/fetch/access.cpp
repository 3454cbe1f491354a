#include "image/fetch/access.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/json/json.h"
#include "image/fetch/public_address.h"

namespace lockstep::image {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAnyHost = "*";
constexpr std::string_view kHostsOption = "--allowed-media-domains (allowed_media_domains)";

// URLs put IPv6 addresses in brackets.
std::string plain_host(std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return lower_case(host);
}

bool is_under(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

Access::Access(const EngineOptions& options) : is_inline_only_(false) {
  std::error_code error;
  // Containers and services start in the root, which would allow everything.
  if (fs::path here = fs::current_path(error); here.has_relative_path()) {
    folders_.push_back(std::move(here));
  }
  for (const std::string& folder : options.allowed_local_media_path) {
    if (fs::path real = fs::canonical(folder, error); !error) folders_.push_back(std::move(real));
  }
  std::ranges::transform(options.allowed_media_domains, std::back_inserter(hosts_), plain_host);
}

// A file outside is refused in the same words whether it exists or not.
void Access::check_path(const std::string& path) const {
  std::error_code error;
  const fs::path whole = fs::absolute(path, error);
  fs::path real = fs::weakly_canonical(whole, error);
  if (error) real = whole.lexically_normal();  // Opening it will fail, and say why.
  const auto holds_it = [&](const fs::path& folder) { return is_under(real, folder); };
  if (std::ranges::any_of(folders_, holds_it)) return;
  fail<InvalidArgument>(
      "{} leads outside the folders that images may come from; allow its folder with "
      "--allowed-local-media-path (allowed_local_media_path)",
      path);
}

void Access::check_connection(const weights::Connection& connection) const {
  const std::string host = plain_host(connection.host);
  if (std::ranges::count(hosts_, host) > 0 || std::ranges::count(hosts_, kAnyHost) > 0) return;
  if (!hosts_.empty()) fail<InvalidArgument>("the host {} is not among {}", host, kHostsOption);
  if (connection.address != nullptr ? is_public(*connection.address) : !has_private_address(host)) {
    return;
  }
  fail<InvalidArgument>("the host {} has a private address; allow it with {}", host, kHostsOption);
}

void check_access_options(const EngineOptions& options) {
  for (const std::string& folder : options.allowed_local_media_path) {
    if (std::error_code ignored; fs::is_directory(folder, ignored)) continue;
    fail<InvalidArgument>("allowed_local_media_path: {} is not a folder", Json(folder).dump());
  }
  for (const std::string& host : options.allowed_media_domains) {
    const bool has_port = std::ranges::count(host, ':') == 1;
    const bool is_name = !host.empty() && host.find_first_of("/*, ") == std::string::npos;
    if (host == kAnyHost || (is_name && !has_port)) continue;
    fail<InvalidArgument>("allowed_media_domains: {} is neither * nor a host without a port",
                          Json(host).excerpt());
  }
}

}  // namespace lockstep::image
