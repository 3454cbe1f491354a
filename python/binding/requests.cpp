// Requests and their outputs.

#include "binding/binding.h"
#include "binding/values.h"
#include "fields/enum_names.h"
#include "lockstep/request.h"
#include "protocol/replies/chat_message.h"
#include "protocol/requests/chat_fields.h"

namespace lockstep::python {
namespace {

Request make_request(Prompt prompt, SamplingParams params, const Processor* processor,
                     nb::object argument, std::string lora, std::vector<AnyImage> images,
                     std::string lora_source, int64_t priority, std::string cache_salt, bool stream,
                     std::optional<uint64_t> seed_index) {
  Request request{.prompt = std::move(prompt),
                  .params = std::move(params),
                  .stream = stream,
                  .seed_index = seed_index,
                  .logits_processor = processor != nullptr ? processor->function : nullptr,
                  .processor_argument = argument.is_none() ? nullptr : share(std::move(argument)),
                  .lora = std::move(lora),
                  .cache_salt = std::move(cache_salt),
                  .lora_source = std::move(lora_source),
                  .priority = priority};
  for (AnyImage& image : images) request.images.push_back(std::move(image.content));
  return request;
}

Chat make_chat(std::string messages_json, std::string variables_json, std::string chat_template,
               nb::handle turn) {
  Chat chat{.messages_json = std::move(messages_json),
            .variables_json = std::move(variables_json),
            .chat_template = std::move(chat_template)};
  const Json given = json_of(turn);
  protocol::Fields fields(given);
  protocol::read_turn_fields(fields, chat);
  fields.refuse_others();
  return chat;
}

std::optional<Dict> parsed_message(const CompletionOutput& sample) {
  if (!sample.message) return std::nullopt;
  return dict_of(protocol::message_json(*sample.message).as_object());
}

std::vector<std::pair<TokenId, float>> top_pairs(const PositionLogprobs& position) {
  std::vector<std::pair<TokenId, float>> pairs;
  pairs.reserve(position.top.size());
  for (const auto& [token, logprob] : position.top) pairs.emplace_back(token, logprob);
  return pairs;
}

/// How many tokens and log-probabilities there are to convert.
size_t size_of(const RequestOutput& output) {
  size_t size = 0;
  const auto add = [&](const std::vector<PositionLogprobs>& positions) {
    for (const PositionLogprobs& position : positions) size += 1 + position.top.size();
  };
  add(output.prompt_logprobs);
  for (const CompletionOutput& sample : output.outputs) {
    size += sample.token_ids.size() + sample.routed_experts.ids.size();
    add(sample.logprobs);
    for (const std::vector<TokenId>& mask : sample.sampling_mask) size += mask.size();
  }
  return size;
}

/// For a request that never reached the engine.
RequestOutput aborted_output(int samples, int64_t weight_version) {
  RequestOutput output{.status = RequestStatus::kFinished};
  for (int index = 0; index < samples; ++index) {
    output.outputs.push_back(
        {.index = index, .finish_reason = FinishReason::kAbort, .weight_version = weight_version});
  }
  return output;
}

void bind_outputs(nb::module_& module) {
  nb::class_<PositionLogprobs>(module, "PositionLogprobs")
      .def_ro("logprob", &PositionLogprobs::logprob)
      .def_ro("rank", &PositionLogprobs::rank)
      .def_prop_ro("top", top_pairs);

  nb::class_<RoutedExperts>(module, "RoutedExperts")
      .def_ro("layers", &RoutedExperts::layers)
      .def_ro("top_k", &RoutedExperts::top_k)
      .def_ro("ids", &RoutedExperts::ids);

  nb::class_<CompletionOutput>(module, "CompletionOutput")
      .def_ro("index", &CompletionOutput::index)
      .def_ro("text", &CompletionOutput::text)
      .def_prop_ro("parsed", parsed_message)
      .def_ro("token_ids", &CompletionOutput::token_ids)
      .def_ro("logprobs", &CompletionOutput::logprobs)
      .def_prop_ro("finish_reason",
                   [](const CompletionOutput& self) { return name_of(self.finish_reason); })
      .def_ro("stop_reason", &CompletionOutput::stop_reason)
      .def_ro("seed", &CompletionOutput::seed)
      .def_ro("weight_version", &CompletionOutput::weight_version)
      .def_ro("token_weight_versions", &CompletionOutput::token_weight_versions)
      .def_ro("adapter_version", &CompletionOutput::adapter_version)
      .def_ro("token_adapter_versions", &CompletionOutput::token_adapter_versions)
      .def_ro("routed_experts", &CompletionOutput::routed_experts)
      .def_ro("sampling_mask", &CompletionOutput::sampling_mask)
      .def_ro("drawn_logprobs", &CompletionOutput::drawn_logprobs);

  nb::class_<RequestOutput>(module, "RequestOutput")
      .def_ro("id", &RequestOutput::id)
      .def_prop_ro("failed",
                   [](const RequestOutput& self) { return self.status == RequestStatus::kFailed; })
      .def_prop_ro(
          "engine_failed",
          [](const RequestOutput& self) { return self.status == RequestStatus::kEngineFailed; })
      .def_prop_ro("is_last",
                   [](const RequestOutput& self) { return self.status != RequestStatus::kRunning; })
      .def_prop_ro("size", size_of)
      .def_static("aborted", aborted_output, "samples"_a, "weight_version"_a)
      .def("append", &RequestOutput::append, "piece"_a)
      .def_ro("error", &RequestOutput::error)
      .def_ro("prompt_token_ids", &RequestOutput::prompt_token_ids)
      .def_ro("prompt_logprobs", &RequestOutput::prompt_logprobs)
      .def_ro("num_cached_tokens", &RequestOutput::num_cached_tokens)
      .def_ro("outputs", &RequestOutput::outputs);
}

}  // namespace

void bind_requests(nb::module_& module) {
  bind_outputs(module);

  nb::class_<Chat>(module, "Chat")
      .def(nb::new_(&make_chat), "messages_json"_a, "variables_json"_a, "chat_template"_a,
           "turn"_a);
  nb::class_<Request>(module, "Request")
      .def(nb::new_(&make_request), "prompt"_a, "params"_a, nb::kw_only(),
           "logits_processor"_a = nb::none(), "processor_argument"_a = nb::none(), "lora"_a = "",
           "images"_a = std::vector<AnyImage>(), "lora_source"_a = "", "priority"_a = 0,
           "cache_salt"_a = "", "stream"_a = false, "seed_index"_a = nb::none());
}

}  // namespace lockstep::python
