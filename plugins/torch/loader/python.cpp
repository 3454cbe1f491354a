// A few functions of Python's C API, found at run time: most processes never need them.

#include "loader/python.h"

#include <dlfcn.h>
#include <lockstep/error.h>

#include <mutex>
#include <span>
#include <sstream>

namespace lockstep::aten {
namespace {

template <typename Result, typename... Arguments>
Result call_python(const char* name, Arguments... arguments) {
  void* function = ::dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) throw InvalidArgument(std::string("this Python has no ") + name);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

// The Python that built the plugin, with the packages of its environment.
void start_interpreter(const std::string& package) {
  if (::dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr) return;
  if (::dlopen(LOCKSTEP_PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL) == nullptr)
    throw InvalidArgument(package + " needs Python as a shared library: " + ::dlerror());
  call_python<void>("Py_SetProgramName", L"" LOCKSTEP_PYTHON_PROGRAM);
  call_python<void>("Py_InitializeEx", /*handles_signals=*/0);
  call_python<void*>("PyEval_SaveThread");
}

// It runs in a scope of its own, to leave the names of a program's __main__ alone. It writes its
// error into the buffer, so that no Python object need be handled.
std::string make_script(const std::string& package, const std::string& statement,
                        std::span<char> error) {
  std::ostringstream script;
  script << "exec('''\n"
         << "try:\n"
         << "  import torch, " << package << "\n"
         << "  " << statement << "\n"
         << "except Exception as error:\n"
         << "  import ctypes\n"
         << "  text = repr(error).encode(errors='replace')[:" << error.size() - 1 << "]\n"
         << "  ctypes.memmove(" << static_cast<void*>(error.data()) << ", text, len(text))\n"
         << "''', {})\n";
  return script.str();
}

}  // namespace

void import_vendor_package(const std::string& package, const std::string& statement) {
  static std::once_flag started;
  std::call_once(started, start_interpreter, package);

  char error[1024] = "";
  const std::string script = make_script(package, statement, error);
  const int state = call_python<int>("PyGILState_Ensure");
  const int status = call_python<int>("PyRun_SimpleString", script.c_str());
  call_python<void>("PyGILState_Release", state);
  if (status != 0 || error[0] != '\0')
    throw InvalidArgument("cannot start " + package + ": " + error);
}

}  // namespace lockstep::aten
