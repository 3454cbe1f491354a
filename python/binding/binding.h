#pragma once

// Every file must see the same conversions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding/membership.h"
#include "lockstep/comm/group.h"
#include "lockstep/request.h"
#include "lockstep/weights.h"

// The parts of lockstep._core, which gives Python what it needs of the API in include/lockstep/.
// Every call that waits releases the GIL, and Ctrl-C can end it. The build writes the module's type
// stub from the signatures here, so a result needs a more exact type than nb::object.
namespace lockstep::python {

using namespace nb::literals;

/// Python's Tensor: a view that keeps its memory's owner alive. See _convert/arrays.py.
struct Array {
  TensorView view;
  std::shared_ptr<void> owner;
  bool is_writable = true;

  static Array of(const comm::Tensor& tensor);
  /// Throws InvalidArgument if it is read-only.
  const TensorView& writable_view() const;
};

/// Python's NamedTensor.
struct NamedArray {
  NamedTensor tensor;
  std::shared_ptr<void> owner;
};

/// Python's LogitsProcessor.
struct Processor {
  std::shared_ptr<const LogitsProcessor> function;
};

/// Python's Image.
struct AnyImage {
  Image content;
};

using World = Owned<Membership>;
using GroupMember = Member<comm::Group>;

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

/// Whether this thread is one that an engine has lent to a Python function.
bool in_logits_processor();

void bind_arrays(nb::module_& module);
void bind_world(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_collectives(nb::module_& module, nb::class_<GroupMember>& group);
void bind_options(nb::module_& module);
void bind_processors(nb::module_& module);
void bind_images(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_model_ops(nb::module_& module);
void bind_protocol(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_http_server(nb::module_& module);

}  // namespace lockstep::python
