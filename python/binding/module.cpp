#include <cstring>

#include "binding/binding.h"
#include "lockstep/error.h"

namespace lockstep::python {
namespace {

// nb::exception would not do: it takes only one base class, and fails on a message that holds a
// path which is not UTF-8.
template <typename E>
void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const E& error) {
    const nb::object text = nb::steal(
        PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(type), text.ptr());
  }
}

template <typename E>
nb::handle bind_error(nb::module_& module, const std::string& name, nb::handle bases,
                      const char* doc) {
  // Tracebacks say lockstep.Error. The stub generator imports this module without its package, and
  // then finds the errors to be the module's own.
  const auto module_name = nb::cast<std::string>(module.attr("__name__"));
  const std::string full_name = module_name.substr(0, module_name.find('.')) + "." + name;
  PyObject* type = PyErr_NewExceptionWithDoc(full_name.c_str(), doc, bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr(name.c_str()) = nb::handle(type);
  nb::register_exception_translator(translate<E>, type);
  return type;
}

// Translators are tried last to first, so the base comes first.
void bind_errors(nb::module_& module) {
  const nb::handle base =
      bind_error<Error>(module, "Error", PyExc_RuntimeError, "The base of Lockstep's errors.");
  bind_error<InvalidArgument>(module, "InvalidArgument",
                              nb::make_tuple(base, nb::handle(PyExc_ValueError)),
                              "An option, request or argument is wrong.");
  bind_error<ModelError>(module, "ModelError", base,
                         "A model cannot be fetched, is damaged or unsupported, or is too large.");
  bind_error<CommError>(module, "CommError", base,
                        "A rank died, stalled or made another call than its peers.");
  bind_error<NotServing>(module, "NotServing", base, "The engine is asleep or lacks weights.");
  bind_error<EngineError>(module, "EngineError", base, "The engine has failed or was shut down.");
}

}  // namespace
}  // namespace lockstep::python

NB_MODULE(_core, module) {
  using namespace lockstep::python;
  // A daemon thread or a cycle may rightly hold our objects past the exit.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = LOCKSTEP_VERSION;  // A stub would leave out __version__.
  watch_interpreter();
  bind_errors(module);
  bind_arrays(module);
  bind_world(module);
  bind_groups(module);
  bind_options(module);
  bind_processors(module);
  bind_images(module);
  bind_requests(module);
  bind_engine(module);
  bind_model_ops(module);
  bind_http_server(module);
  bind_protocol(module);
  bind_rows(module);
}
