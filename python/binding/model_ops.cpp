// What lockstep.align runs: a model's ops, on a trainer's tensors.

#include "lockstep/model_ops.h"

#include "binding/binding.h"
#include "fields/enum_names.h"

namespace lockstep::python {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;
using Adapter = std::tuple<Array, Array, float>;

std::vector<TensorView> views_of(const std::vector<Array>& arrays) {
  std::vector<TensorView> views;
  views.reserve(arrays.size());
  for (const Array& array : arrays) views.push_back(array.view);
  return views;
}

std::unique_ptr<ModelOps> make_ops(std::string folder, const Shapes& shapes, std::string dtype,
                                   std::string platform, int device, int threads,
                                   std::optional<int> max_model_len, std::string_view quantization,
                                   std::string_view kv_cache_dtype) {
  ModelOps::Options options{
      std::move(folder), {}, std::move(dtype), std::move(platform), device, threads, max_model_len};
  options.quantization = parse_named<Quantization>("quantization", quantization);
  options.kv_cache_dtype = parse_named<KvCacheDtype>("kv_cache_dtype", kv_cache_dtype);
  for (const auto& [name, shape] : shapes) options.parameters[name] = Shape(shape);
  return without_gil([&] { return std::make_unique<ModelOps>(options); });
}

void run_op(ModelOps& ops, size_t op, const std::vector<Array>& inputs,
            const std::vector<Array>& parameters, std::vector<int32_t> lengths,
            const std::optional<Adapter>& adapter, const Array& output) {
  ModelOps::Call call{views_of(inputs), views_of(parameters), std::move(lengths)};
  if (adapter) {
    const auto& [a, b, scale] = *adapter;
    call.adapter = {a.view, b.view, scale};
  }
  without_gil([&] { ops.run(op, call, output.writable_view()); });
}

void quantize_parameter(ModelOps& ops, const std::string& parameter, const Array& values,
                        const Array& output) {
  without_gil([&] { ops.quantize(parameter, values.view, output.writable_view()); });
}

std::vector<float> score_tokens(ModelOps& ops, const Array& logits,
                                const std::vector<TokenId>& tokens, double temperature, int top_k,
                                double top_p, double min_p) {
  return without_gil(
      [&] { return ops.score(logits.view, tokens, {temperature, top_k, top_p, min_p}); });
}

}  // namespace

void bind_model_ops(nb::module_& module) {
  using Op = ModelOps::Op;
  nb::class_<Op>(module, "ModelOp")
      .def_ro("name", &Op::name)
      .def_ro("inputs", &Op::inputs)
      .def_ro("parameters", &Op::parameters)
      .def_ro("quantized", &Op::quantized)
      .def_ro("settings", &Op::settings)
      .def_prop_ro("dtype", [](const Op& op) { return to_string(op.dtype); })
      .def_ro("first_row", &Op::first_row)
      .def_ro("width", &Op::width)
      .def_ro("is_in_head", &Op::is_in_head);

  nb::class_<ModelOps>(module, "ModelOps")
      .def(nb::new_(&make_ops), "folder"_a, "shapes"_a, "dtype"_a, "platform"_a, "device"_a,
           "threads"_a, "max_model_len"_a.none(), "quantization"_a, "kv_cache_dtype"_a)
      .def_prop_ro("ops", &ModelOps::ops, nb::rv_policy::copy)
      .def_prop_ro("kernel_set", &ModelOps::kernel_set)
      .def("run", run_op, "op"_a, "inputs"_a, "parameters"_a, "lengths"_a, "adapter"_a.none(),
           "output"_a)
      .def("quantize", quantize_parameter, "parameter"_a, "values"_a, "output"_a)
      .def("score", score_tokens, "logits"_a, "tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a);
}

}  // namespace lockstep::python
