// A few functions of Python's stable ABI, found at run time: most processes never need them.

#include "loader/python.h"

#include <dlfcn.h>
#include <lockstep/error.h>

#include <cstring>
#include <mutex>

namespace lockstep::aten {
namespace {

template <typename Result, typename... Arguments>
Result call_python(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_DEFAULT, name))(arguments...);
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

}  // namespace

void import_vendor_package(const std::string& package, const std::string& statement) {
  static std::once_flag started;
  std::call_once(started, start_interpreter, package);

  // The script writes its error here, so that no Python object need be handled.
  char error[1024] = "";
  const std::string script =
      "def load():\n"
      "  try:\n"
      "    import torch, " +
      package +
      "\n"
      "    " +
      statement +
      "\n"
      "  except Exception as error:\n"
      "    import ctypes\n"
      "    text = repr(error).encode(errors='replace')[:" +
      std::to_string(sizeof error - 1) +
      "]\n"
      "    ctypes.memmove(" +
      std::to_string(reinterpret_cast<uintptr_t>(error)) +
      ", text, len(text))\n"
      "load()\n";
  const int state = call_python<int>("PyGILState_Ensure");
  const int status = call_python<int>("PyRun_SimpleString", script.c_str());
  call_python<void>("PyGILState_Release", state);
  if (status != 0 || error[0] != '\0')
    throw InvalidArgument("cannot start " + package + ": " + error);
}

}  // namespace lockstep::aten
