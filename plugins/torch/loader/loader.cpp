// The plugin that the library loads. It links no torch, so that listing the platforms is quick, and
// so that a wrong torch is an error and not a crash. It then loads the module for one vendor.

#include <dlfcn.h>
#include <link.h>
#include <lockstep/error.h>
#include <lockstep/plugin/platform.h>
#include <lockstep/plugin/plugin.h>

#include <filesystem>
#include <fstream>

#include "loader/python.h"

namespace lockstep::aten {
namespace {

namespace fs = std::filesystem;

const std::string kRebuild =
    "; rebuild it with scripts/build-torch-plugin or python -m lockstep.build_torch_plugin";

fs::path own_folder() {
  Dl_info info{};
  ::dladdr(reinterpret_cast<void*>(&own_folder), &info);
  return fs::absolute(info.dli_fname).parent_path();
}

// Resolved at load, before the host can leave the directory that a relative name refers to.
const fs::path kModules = own_folder() / "torch";

// The one that the process has loaded, or else the one that the modules would load.
fs::path torch_folder() {
  const std::unique_ptr<void, int (*)(void*)> loaded(
      ::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), ::dlclose);
  link_map* library = nullptr;
  if (!loaded || ::dlinfo(loaded.get(), RTLD_DI_LINKMAP, static_cast<void*>(&library)) != 0)
    return LOCKSTEP_TORCH_FOLDER;
  return fs::path(library->l_name).parent_path().parent_path();
}

std::string installed_version(const fs::path& torch) {
  std::ifstream file(torch / "version.py");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("__version__")) continue;
    const size_t start = line.find_first_of("'\"") + 1;
    return line.substr(start, line.find_last_of("'\"") - start);
  }
  return "";
}

void check_torch_version() {
  const fs::path torch = torch_folder();
  const std::string found = installed_version(torch);
  if (found == LOCKSTEP_TORCH_VERSION) return;
  throw InvalidArgument("the torch plugin was built for torch " LOCKSTEP_TORCH_VERSION ", but " +
                        torch.string() + " has " + (found.empty() ? "none" : found) + kRebuild);
}

std::unique_ptr<Platform> load_platform(const PlatformOptions& options) {
  const std::string vendor = options.name.substr(options.name.find(':') + 1);
  const fs::path module = kModules / (vendor + ".so");
  if (!fs::exists(module)) {
    const std::string need = vendor == "npu" ? "torch_npu" : "a CUDA build of torch";
    throw InvalidArgument("the platform " + options.name + " needs " + need +
                          ", which the plugin was built without" + kRebuild);
  }
  check_torch_version();
  if (vendor == "npu") import_vendor_package("torch_npu", "torch.npu.init()");

  void* library = ::dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    throw InvalidArgument("cannot load " + options.name + ": " + ::dlerror() + kRebuild);
  const auto describe =
      reinterpret_cast<decltype(&lockstep_plugin)>(::dlsym(library, "lockstep_plugin"));
  return describe()->platforms.front().create(options);
}

constexpr PlatformEntry kPlatforms[] = {
    {"torch:cpu", load_platform},
    {"torch:cuda", load_platform},
    {"torch:npu", load_platform},
#if defined(LOCKSTEP_TORCH_MOCK)
    {"torch:mock", load_platform},
#endif
};

}  // namespace
}  // namespace lockstep::aten

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::Plugin kPlugin{.platforms = lockstep::aten::kPlatforms};
  return &kPlugin;
}
