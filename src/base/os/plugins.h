#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/plugin/plugin.h"

/// Plugins are the *.so files in the folders of LOCKSTEP_PLUGIN_PATH and in lib/lockstep/plugins.
namespace lockstep::plugins {

/// The first entry of that name, or null. For "a" or "a:b", the file a.so is tried first, so that
/// no other need be loaded; if it is no usable plugin, InvalidArgument says why. Other such files
/// give a warning.
const PlatformEntry* find_platform(std::string_view name);
const BackendEntry* find_backend(std::string_view name);
const TransportEntry* find_transport(std::string_view name);

/// Whether there is a file of that name and ".so". It loads nothing.
bool has_file(std::string_view name);

/// These load every plugin. The backends include the transports.
std::vector<std::string> platform_names();
std::vector<std::string> backend_names();

}  // namespace lockstep::plugins
