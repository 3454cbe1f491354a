#include <nanobind/ndarray.h>

#include <algorithm>

#include "base/error.h"
#include "binding/binding.h"

namespace lockstep::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Extents = std::vector<int64_t>;
using DtypeName = std::optional<std::string>;

constexpr auto kFloat8E4m3fn = static_cast<Code>(10);  // From DLPack 1.1.
constexpr std::pair<Dtype, Code> kCodes[] = {
    {Dtype::kF32, Code::Float},   {Dtype::kF64, Code::Float}, {Dtype::kF16, Code::Float},
    {Dtype::kBF16, Code::Bfloat}, {Dtype::kI8, Code::Int},    {Dtype::kU8, Code::UInt},
    {Dtype::kI32, Code::Int},     {Dtype::kI64, Code::Int},   {Dtype::kF8, kFloat8E4m3fn}};
constexpr std::string_view kDtypes =
    "float64, float32, float16, bfloat16, float8_e4m3fn, int64, int32, int8, uint8";

nb::dlpack::dtype to_dlpack(Code code, size_t bytes) {
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * bytes), 1};
}

nb::dlpack::dtype to_dlpack(Dtype dtype) {
  const auto* entry = std::ranges::find(kCodes, dtype, &std::pair<Dtype, Code>::first);
  return to_dlpack(entry->second, size_of(dtype));
}

Dtype from_dlpack(nb::dlpack::dtype given, nb::handle array) {
  for (const auto& [dtype, code] : kCodes) {
    if (to_dlpack(dtype) == given) return dtype;
  }
  const nb::str name(nb::getattr(array, "dtype", nb::str("another")));
  fail<InvalidArgument>("its dtype is {}, and not one of {}", name.c_str(), kDtypes);
}

Dtype parse_dtype(std::string_view name) {
  for (const auto& [dtype, code] : kCodes) {
    if (to_string(dtype) == name) return dtype;
  }
  fail<InvalidArgument>("the dtype {} is not one of {}", name, kDtypes);
}

Dtype reinterpreted(size_t element_bytes, std::string_view name) {
  const Dtype dtype = parse_dtype(name);
  if (size_of(dtype) != element_bytes) {
    fail<InvalidArgument>("elements of {} bytes cannot be read as {}", element_bytes, name);
  }
  return dtype;
}

Array import_array(nb::handle source, const DtypeName& dtype) {
  using ReadOnly = nb::ndarray<nb::ro>;
  ReadOnly array;
  nb::ndarray<> writable;
  if (nb::try_cast(source, writable, /*convert=*/false)) {
    array = ReadOnly(writable);
  } else if (!nb::try_cast(source, array, /*convert=*/false)) {
    fail<InvalidArgument>("this {} offers no numbers by DLPack or the buffer protocol",
                          nb::inst_name(source).c_str());
  }
  if (array.device_type() != nb::device::cpu::value) {
    fail<InvalidArgument>("it is not in host memory, and only torch's tensors may be on a device");
  }
  const TensorView view{
      .data = const_cast<void*>(array.data()),
      .dtype = dtype ? reinterpreted(array.itemsize(), *dtype) : from_dlpack(array.dtype(), source),
      .shape = Shape(std::span(array.shape_ptr(), array.ndim())),
      .strides = Shape(std::span(array.stride_ptr(), array.ndim()))};
  return {view, std::make_shared<ReadOnly>(std::move(array)), writable.is_valid()};
}

/// It takes an address, since some devices' tensors lack DLPack. `device` is DLPack's device type
/// and the device's index.
Array import_device_array(nb::handle owner, uintptr_t address, std::string_view dtype,
                          const Extents& shape, const Extents& strides,
                          std::pair<int32_t, int32_t> device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const TensorView view{reinterpret_cast<void*>(address),
                        parse_dtype(dtype),
                        Shape(shape),
                        Shape(strides),
                        {device.first, device.second}};
  // An empty ndarray holds the owner, because any thread may release one: it takes the GIL itself.
  return {view, std::make_shared<nb::ndarray<>>(nullptr, std::initializer_list<size_t>{0}, owner)};
}

/// The same memory, for DLPack and the buffer protocol. `dtype` may also be "int16", for libraries
/// that cannot import bfloat16.
nb::any export_array(const Array& array, const DtypeName& dtype) {
  const TensorView& view = array.writable_view();
  const size_t element_bytes = size_of(view.dtype);
  const nb::dlpack::dtype type =
      dtype == "int16" && element_bytes == 2
          ? to_dlpack(Code::Int, element_bytes)
          : to_dlpack(dtype ? reinterpreted(element_bytes, *dtype) : view.dtype);
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  return nb::borrow<nb::any>(nb::cast(
      nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), nb::find(array),
                                 view.strides.begin(), type, view.device.type, view.device.index)));
}

NamedArray name_array(std::string name, const Array& values,
                      const std::optional<std::pair<Extents, Extents>>& shard) {
  NamedArray named{{.name = std::move(name), .values = values.view}, values.owner};
  if (shard) named.tensor.shard = {Shape(shard->first), Shape(shard->second)};
  return named;
}

}  // namespace

Array Array::of(const comm::Tensor& tensor) {
  return {tensor, std::make_shared<comm::Tensor>(tensor)};
}

const TensorView& Array::writable_view() const {
  if (!is_writable) fail<InvalidArgument>("the array is read-only, but this call writes to it");
  return view;
}

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(module, "Tensor")
      .def(
          "__init__",
          [](Array* self, nb::handle array, const DtypeName& dtype) {
            new (self) Array(import_array(array, dtype));
          },
          "array"_a.none(), "dtype"_a = nb::none())
      .def_static("on_device", import_device_array, "owner"_a, "address"_a, "dtype"_a, "shape"_a,
                  "strides"_a, "device"_a)
      .def_prop_ro("dtype", [](const Array& self) { return to_string(self.view.dtype); })
      .def_prop_ro(
          "shape",
          [](const Array& self) { return Extents(self.view.shape.begin(), self.view.shape.end()); })
      .def("export", export_array, "dtype"_a = nb::none());

  nb::class_<NamedArray>(module, "NamedTensor")
      .def(nb::new_(&name_array), "name"_a, "values"_a, "shard"_a = nb::none());
}

}  // namespace lockstep::python
