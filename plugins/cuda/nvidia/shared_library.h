#pragma once

#include <dlfcn.h>
#include <lockstep/error.h>

#include <string>

/// Declares a member with a C function's name and type, from the SharedLibrary called `library`.
/// Headers rename some functions by macros, so the name is expanded first.
#define LOCKSTEP_IMPORT(function) LOCKSTEP_IMPORT_EXPANDED(function)
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name.
#define LOCKSTEP_IMPORT_EXPANDED(function) \
  decltype(&::function) function = library.find<decltype(&::function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

namespace lockstep::gpu {

/// A library that is loaded when it is first needed, so that the plugin loads anywhere. If the
/// process has one of that name already, as a trainer's does, that is the one. It is never closed.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name)
      : name_(name), handle_(::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw InvalidArgument(::dlerror());
  }

  template <typename Function>
  Function find(const char* symbol) const {
    void* address = ::dlsym(handle_, symbol);
    if (address == nullptr) throw InvalidArgument(name_ + " is too old: it has no " + symbol);
    return reinterpret_cast<Function>(address);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace lockstep::gpu
