#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "lockstep/export.h"
#include "lockstep/plugin/backend.h"
#include "lockstep/plugin/transport.h"

namespace lockstep {

class Platform;
struct PlatformOptions;

/// Rises with every change to the headers in this folder that a built plugin would notice.
inline constexpr uint32_t kPluginInterfaceVersion = 7;

/// Something that a plugin can make, and the name by which users ask for it.
template <typename Product, typename Request>
struct PluginEntry {
  const char* name;
  std::unique_ptr<Product> (*create)(const Request&);
};

using PlatformEntry = PluginEntry<Platform, PlatformOptions>;
using BackendEntry = PluginEntry<Backend, BackendRequest>;
using TransportEntry = PluginEntry<Transport, TransportRequest>;

/// What a plugin offers. The first two fields keep their place in every version.
struct Plugin {
  uint32_t interface_version = kPluginInterfaceVersion;
  /// Tells apart the standard libraries and ABIs that cannot exchange objects.
  uint32_t string_size = sizeof(std::string);

  std::span<const PlatformEntry> platforms;
  std::span<const BackendEntry> backends;
  /// Each becomes a host backend of the same name.
  std::span<const TransportEntry> transports;
};

}  // namespace lockstep

/// The one symbol that a plugin defines. The result must stay valid; a plugin is never unloaded.
extern "C" LOCKSTEP_API const lockstep::Plugin* lockstep_plugin();
