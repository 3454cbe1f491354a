// Python's sampling fields and control arguments, read by the code that reads the server's.

#include <limits>

#include "binding/values.h"
#include "protocol/replies/sglang_reply.h"
#include "protocol/requests/control_fields.h"
#include "protocol/requests/fields.h"

namespace lockstep::python {
namespace {

/// Python's SglangPrompt, which outlives the arguments that it was read from.
struct SglangQuery {
  protocol::SglangItem item;
  Request request;
  Json images;
  Json processor;
  Json custom_params;
  std::string refusal;
};

SamplingParams parse_sampling_params(nb::handle given) {
  const Json object = json_of(given);
  protocol::Fields fields(object);
  SamplingParams params;
  fields.sampling(params);
  fields.refuse_others();
  params.validate();
  return params;
}

std::pair<std::vector<SglangQuery>, bool> read_sglang_call(const Owned<Engine>& engine,
                                                           nb::handle arguments) {
  const Json body = json_of(arguments);
  std::vector<SglangQuery> queries;
  const auto add = [&](protocol::SglangPrompt prompt) {
    prompt.request.params.validate();  // Even with return_errors: `n` is the number of replies.
    Json::Array images;
    for (const Json* image : prompt.images) images.push_back(*image);
    queries.push_back({std::move(prompt.item), std::move(prompt.request), std::move(images),
                       *prompt.processor, *prompt.custom_params, std::move(prompt.refusal)});
  };
  const bool is_batch = without_gil([&] {
    protocol::Fields fields(body);
    constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
    return protocol::read_sglang_prompts(fields, protocol::catalog_of(*engine), kNoLimit, add);
  });
  return {std::move(queries), is_batch};
}

std::vector<Dict> sglang_replies(const SglangQuery& query, const RequestOutput& output,
                                 double seconds) {
  std::vector<Dict> replies;
  replies.reserve(output.outputs.size());
  for (const CompletionOutput& sample : output.outputs)
    replies.push_back(
        dict_of(protocol::sglang_reply(query.item, output, sample, seconds).as_object()));
  return replies;
}

void bind_sampling_fields(nb::module_& module) {
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::new_(&parse_sampling_params), "fields"_a)
      .def_ro("n", &SamplingParams::n)
      .def_ro("seed", &SamplingParams::seed)
      .def_rw("return_routed_experts", &SamplingParams::return_routed_experts)
      .def_rw("return_sampling_mask", &SamplingParams::return_sampling_mask);
  module.def(
      "default_sampling_fields",
      [](const Owned<Engine>& engine, bool is_chat) {
        return dict_of(to_json(engine->default_params(is_chat)).as_object());
      },
      "engine"_a, "is_chat"_a);
}

void bind_sglang_calls(nb::module_& module) {
  using Self = const SglangQuery&;
  nb::class_<SglangQuery>(module, "SglangPrompt")
      .def_prop_ro("token_ids",
                   [](Self self) { return std::get<std::vector<TokenId>>(self.request.prompt); })
      .def_ro("refusal", &SglangQuery::refusal)
      .def_prop_ro("params", [](Self self) { return self.request.params; })
      .def_prop_ro("lora", [](Self self) { return self.request.lora; })
      .def_prop_ro("lora_source", [](Self self) { return self.request.lora_source; })
      .def_prop_ro("priority", [](Self self) { return self.request.priority; })
      .def_prop_ro("images", [](Self self) { return object_of(self.images); })
      .def_prop_ro("processor", [](Self self) { return object_of(self.processor); })
      .def_prop_ro("custom_params", [](Self self) { return object_of(self.custom_params); })
      .def("replies", sglang_replies, "output"_a, "seconds"_a);
  module.def("read_sglang_call", read_sglang_call, "engine"_a, "arguments"_a);
}

void bind_control_fields(nb::module_& module) {
  module.def(
      "running_requests",
      [](nb::handle mode) { return protocol::parse_running("running", json_of(mode)); },
      "running"_a.none());
  module.def(
      "memory_tags",
      [](nb::handle given) {
        const MemoryTags tags = protocol::parse_memory_tags(json_of(given));
        return std::pair(tags.weights, tags.kv_cache);
      },
      "tags"_a.none());
  module.def(
      "sleep_level", [](nb::handle level) { return protocol::parse_sleep_level(json_of(level)); },
      "level"_a.none());
}

}  // namespace

void bind_protocol(nb::module_& module) {
  bind_sampling_fields(module);
  bind_sglang_calls(module);
  bind_control_fields(module);
}

}  // namespace lockstep::python
