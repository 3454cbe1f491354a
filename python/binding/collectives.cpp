// The calls that a group's members make together, on tensors, bytes and dictionaries of tensors.

#include "binding/binding.h"

namespace lockstep::python {
namespace {

using comm::Group;
using Sizes = std::vector<int64_t>;
using ArrayDict = std::map<std::string, Array>;

comm::TensorViewDict views_of(const ArrayDict& arrays) {
  comm::TensorViewDict views;
  for (const auto& [name, array] : arrays) views.emplace(name, array.view);
  return views;
}

nb::bytes to_python(const std::string& bytes) { return bytes_of(bytes); }
Array to_python(const comm::Tensor& tensor) { return Array::of(tensor); }

ArrayDict to_python(const comm::TensorDict& tensors) {
  ArrayDict arrays;
  for (const auto& [name, tensor] : tensors) arrays.emplace(name, Array::of(tensor));
  return arrays;
}

template <typename T>
auto to_python(const std::optional<T>& item) {
  return item ? std::optional(to_python(*item)) : std::nullopt;
}

template <typename T>
auto to_python(const std::vector<T>& items) {
  std::vector<decltype(to_python(items[0]))> converted;
  converted.reserve(items.size());
  for (const T& item : items) converted.push_back(to_python(item));
  return converted;
}

void bind_tensor_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "all_reduce",
      [](Self self, const Array& input, ReduceOp op) {
        return to_python(self.call(&Group::all_reduce, input.view, op));
      },
      "input"_a, "op"_a);
  group.def(
      "all_gather",
      [](Self self, const Array& input, int dim, const Sizes& sizes) {
        return to_python(self.call(&Group::all_gather, input.view, dim, sizes));
      },
      "input"_a, "dim"_a, "sizes"_a);
  group.def(
      "gather",
      [](Self self, const Array& input, int dst, int dim, const Sizes& sizes) {
        return to_python(self.call(&Group::gather, input.view, dst, dim, sizes));
      },
      "input"_a, "dst"_a, "dim"_a, "sizes"_a);
  group.def(
      "reduce_scatter",
      [](Self self, const Array& input, int dim, ReduceOp op, const Sizes& sizes) {
        return to_python(self.call(&Group::reduce_scatter, input.view, dim, op, sizes));
      },
      "input"_a, "dim"_a, "op"_a, "sizes"_a);
  group.def(
      "all_to_all",
      [](Self self, const Array& input, int scatter_dim, int gather_dim, const Sizes& scatter_sizes,
         const Sizes& gather_sizes) {
        return to_python(self.call(&Group::all_to_all, input.view, scatter_dim, gather_dim,
                                   scatter_sizes, gather_sizes));
      },
      "input"_a, "scatter_dim"_a, "gather_dim"_a, "scatter_sizes"_a, "gather_sizes"_a);
  group.def(
      "broadcast",
      [](Self self, const Array& tensor, int src) {
        const bool only_reads = self.object->rank() == src;
        self.call(&Group::broadcast, only_reads ? tensor.view : tensor.writable_view(), src);
      },
      "tensor"_a, "src"_a = 0);
  group.def("barrier", [](Self self) { self.call(&Group::barrier); });
  group.def(
      "send",
      [](Self self, const Array& tensor, int dst) { self.call(&Group::send, tensor.view, dst); },
      "tensor"_a, "dst"_a);
  group.def(
      "recv",
      [](Self self, const Array& tensor, int src) {
        self.call(&Group::recv, tensor.writable_view(), src);
      },
      "tensor"_a, "src"_a);
}

void bind_bytes_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "broadcast_bytes",
      [](Self self, const nb::bytes& data, int src) {
        return to_python(self.call(&Group::broadcast_bytes, view_of(data), src));
      },
      "data"_a, "src"_a = 0);
  group.def(
      "all_gather_bytes",
      [](Self self, const nb::bytes& data) {
        return to_python(self.call(&Group::all_gather_bytes, view_of(data)));
      },
      "data"_a);
  group.def(
      "gather_bytes",
      [](Self self, const nb::bytes& data, int dst) {
        return to_python(self.call(&Group::gather_bytes, view_of(data), dst));
      },
      "data"_a, "dst"_a = 0);
  group.def(
      "send_bytes",
      [](Self self, const nb::bytes& data, int dst) {
        self.call(&Group::send_bytes, view_of(data), dst);
      },
      "data"_a, "dst"_a);
  group.def(
      "recv_bytes",
      [](Self self, int src) { return to_python(self.call(&Group::recv_bytes, src)); }, "src"_a);
}

void bind_dictionary_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "broadcast_tensors",
      [](Self self, const ArrayDict& tensors, int src) {
        return to_python(self.call(&Group::broadcast_tensors, views_of(tensors), src));
      },
      "tensors"_a, "src"_a = 0);
  group.def(
      "gather_tensors",
      [](Self self, const ArrayDict& tensors, int dst) {
        return to_python(self.call(&Group::gather_tensors, views_of(tensors), dst));
      },
      "tensors"_a, "dst"_a = 0);
  group.def(
      "send_tensors",
      [](Self self, const ArrayDict& tensors, int dst) {
        self.call(&Group::send_tensors, views_of(tensors), dst);
      },
      "tensors"_a, "dst"_a);
  group.def(
      "recv_tensors",
      [](Self self, int src) { return to_python(self.call(&Group::recv_tensors, src)); }, "src"_a);
}

}  // namespace

void bind_collectives(nb::module_& module, nb::class_<GroupMember>& group) {
  nb::enum_<ReduceOp>(module, "ReduceOp")
      .value("SUM", ReduceOp::kSum)
      .value("MIN", ReduceOp::kMin)
      .value("MAX", ReduceOp::kMax)
      .value("PRODUCT", ReduceOp::kProduct);

  bind_tensor_calls(group);
  bind_bytes_calls(group);
  bind_dictionary_calls(group);
}

}  // namespace lockstep::python
