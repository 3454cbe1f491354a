#include "base/os/plugins.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "base/env.h"
#include "base/error.h"
#include "base/os/file.h"
#include "base/os/log.h"

namespace lockstep::plugins {
namespace {

namespace fs = std::filesystem;

template <typename Entry>
using Kind = std::span<const Entry> Plugin::*;

std::vector<fs::path> plugin_files() {
  std::vector<fs::path> folders;
  std::istringstream search_path(env("LOCKSTEP_PLUGIN_PATH").value_or(""));
  for (std::string folder; std::getline(search_path, folder, ':');) folders.emplace_back(folder);
  folders.push_back(install_prefix() / "lib/lockstep/plugins");

  std::vector<fs::path> files;
  for (const fs::path& folder : folders) {
    const auto first = std::ssize(files);
    std::error_code missing;
    for (const auto& entry : fs::directory_iterator(folder, missing)) {
      if (entry.path().extension() == ".so") files.push_back(entry.path());
    }
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

const Plugin& load(const fs::path& file) {
  // Local, since a plugin's libraries may clash with the host's, as Gloo does with libtorch. Never
  // closed, since objects and exceptions that it made may live on.
  void* library = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    fail<InvalidArgument>("cannot load the plugin {}: {}", file.string(), ::dlerror());
  const auto describe =
      reinterpret_cast<decltype(&lockstep_plugin)>(::dlsym(library, "lockstep_plugin"));
  const Plugin* plugin = describe != nullptr ? describe() : nullptr;
  if (plugin == nullptr)
    fail<InvalidArgument>("{} is no plugin: it has no lockstep_plugin()", file.string());
  if (plugin->interface_version != kPluginInterfaceVersion) {
    fail<InvalidArgument>(
        "the plugin {} was built for interface version {}, and this is version {}; rebuild it",
        file.string(), plugin->interface_version, kPluginInterfaceVersion);
  }
  if (plugin->string_size != sizeof(std::string)) {
    fail<InvalidArgument>(
        "the plugin {} was built for another C++ standard library or ABI; rebuild it",
        file.string());
  }
  return *plugin;
}

const Plugin& load_or_warn(const fs::path& file) {
  static constexpr Plugin kNothing;
  try {
    return load(file);
  } catch (const Error& error) {
    log::warning("{}", error.what());
    return kNothing;
  }
}

template <typename Entry>
const Entry* find(Kind<Entry> kind, std::string_view name) {
  std::vector<fs::path> files = plugin_files();
  const std::string_view family = name.substr(0, name.find(':'));
  const auto is_namesake = [&](const fs::path& file) { return file.stem() == family; };
  std::ranges::stable_partition(files, is_namesake);
  for (const fs::path& file : files) {
    const Plugin& plugin = is_namesake(file) ? load(file) : load_or_warn(file);
    for (const Entry& entry : plugin.*kind) {
      if (entry.name == name) return &entry;
    }
  }
  return nullptr;
}

template <typename... Entries>
std::vector<std::string> list_names(Kind<Entries>... kinds) {
  std::vector<std::string> names;
  const auto add = [&](const auto& entries) {
    for (const auto& entry : entries) {
      if (std::ranges::count(names, entry.name) == 0) names.emplace_back(entry.name);
    }
  };
  for (const fs::path& file : plugin_files()) {
    const Plugin& plugin = load_or_warn(file);
    (add(plugin.*kinds), ...);
  }
  return names;
}

}  // namespace

const PlatformEntry* find_platform(std::string_view name) { return find(&Plugin::platforms, name); }
const BackendEntry* find_backend(std::string_view name) { return find(&Plugin::backends, name); }
const TransportEntry* find_transport(std::string_view name) {
  return find(&Plugin::transports, name);
}

bool has_file(std::string_view name) {
  return std::ranges::any_of(plugin_files(),
                             [&](const fs::path& file) { return file.stem() == name; });
}

std::vector<std::string> platform_names() { return list_names(&Plugin::platforms); }
std::vector<std::string> backend_names() {
  return list_names(&Plugin::transports, &Plugin::backends);
}

}  // namespace lockstep::plugins
