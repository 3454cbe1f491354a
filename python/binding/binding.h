#pragma once

// Every file must see the same conversions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding/membership.h"
#include "lockstep/comm/group.h"
#include "lockstep/weights.h"

// The parts of lockstep._core, which python/lockstep/_core.pyi declares.
namespace lockstep::python {

using namespace nb::literals;

/// Python's Tensor.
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

std::vector<NamedTensor> tensors_of(const std::vector<NamedArray>& arrays);

using GroupMember = Member<comm::Group>;

/// Whether this thread is one that an engine has lent to a Python function.
bool in_logits_processor();

void bind_arrays(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_protocol(nb::module_& module);

}  // namespace lockstep::python
