#include <cstring>

#include "base/error.h"
#include "binding/binding.h"
#include "fields/enum_names.h"
#include "lockstep/image_processor.h"
#include "lockstep/request.h"

namespace lockstep::python {
namespace {

thread_local bool is_processing_logits = false;

/// Python's LogitsProcessor.
struct Processor {
  std::shared_ptr<const LogitsProcessor> function;
};

/// Python's Image.
struct AnyImage {
  Image content;
};

/// Python's LogitsRow, which may outlive the call.
struct Row {
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
  nb::object argument;
};

void copy_rows(const TensorView& destination, const TensorView& source) {
  for (int64_t row = 0; row < source.shape[0]; ++row) {
    const TensorView values = source.narrow(0, row, 1);
    std::memcpy(destination.narrow(0, row, 1).data, values.data, values.nbytes());
  }
}

void call_processor(nb::handle function, const comm::Tensor& logits,
                    std::span<const LogitsRow> rows) {
  const nb::gil_scoped_acquire gil;
  if (!gil) fail("the interpreter is exiting");
  nb::list samples;
  for (const LogitsRow& row : rows) {
    samples.append(Row{{row.prompt.begin(), row.prompt.end()},
                       {row.output.begin(), row.output.end()},
                       row.argument != nullptr ? nb::borrow(unshare(row.argument)) : nb::none()});
  }
  try {
    function(Array::of(logits), samples);
  } catch (const nb::python_error& error) {
    const nb::object text = nb::str(error.value()).attr("encode")("utf-8", "backslashreplace");
    fail("{}: {}", nb::type_name(error.type()).c_str(), nb::bytes(text).c_str());
  }
}

Processor wrap_processor(nb::callable function) {
  const auto process = [shared = share(std::move(function))](const TensorView& logits,
                                                             std::span<const LogitsRow> rows) {
    is_processing_logits = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&is_processing_logits,
                                                       [](bool* flag) { *flag = false; });
    // A copy, since the function may keep its array.
    const comm::Tensor own = comm::Tensor::empty(logits.dtype, logits.shape);
    copy_rows(own, logits);
    call_processor(unshare(shared.get()), own, rows);
    copy_rows(logits, own);
  };
  return {std::make_shared<const LogitsProcessor>(process)};
}

Request make_request(Prompt prompt, SamplingParams params, bool stream,
                     std::optional<uint64_t> seed_index, const Processor* processor,
                     nb::object argument, std::string lora, std::vector<AnyImage> images,
                     std::string lora_source) {
  Request request{.prompt = std::move(prompt),
                  .params = std::move(params),
                  .stream = stream,
                  .seed_index = seed_index,
                  .logits_processor = processor != nullptr ? processor->function : nullptr,
                  .processor_argument = argument.is_none() ? nullptr : share(std::move(argument)),
                  .lora = std::move(lora),
                  .lora_source = std::move(lora_source)};
  for (AnyImage& image : images) request.images.push_back(std::move(image.content));
  return request;
}

auto as_pairs(std::vector<TokenLogprob> PositionLogprobs::* field) {
  return [field](const PositionLogprobs& position) {
    nb::list pairs;
    for (const auto& [token, logprob] : position.*field)
      pairs.append(nb::make_tuple(token, logprob));
    return pairs;
  };
}

void bind_processors(nb::module_& module) {
  nb::class_<Row>(module, "LogitsRow")
      .def_ro("prompt", &Row::prompt)
      .def_ro("output", &Row::output)
      .def_ro("argument", &Row::argument);
  nb::class_<Processor>(module, "LogitsProcessor").def(nb::new_(&wrap_processor), "function"_a);
  module.def(
      "ban_tokens",
      [](std::vector<TokenId> tokens) { return Processor{ban_tokens(std::move(tokens))}; },
      "tokens"_a);
  module.def(
      "limit_thinking",
      [](int tokens, TokenId start, TokenId end, TokenId newline) {
        return Processor{limit_thinking({tokens, start, end, newline})};
      },
      "tokens"_a, "start"_a, "end"_a, "newline"_a);
}

void bind_images(nb::module_& module) {
  module.attr("MAX_IMAGE_PIXELS") = RgbImage::kMaxPixels;
  nb::class_<AnyImage>(module, "Image")
      .def_static(
          "of_reference",
          [](const nb::bytes& text) {
            return AnyImage{ImageReference{{text.c_str(), text.size()}}};
          },
          "text"_a)
      .def_static(
          "of_file",
          [](const nb::bytes& file) { return AnyImage{EncodedImage{{file.c_str(), file.size()}}}; },
          "file"_a)
      .def_static(
          "of_rgb",
          [](int width, int height, const nb::bytes& pixels) {
            const auto* first = static_cast<const uint8_t*>(pixels.data());
            return AnyImage{RgbImage{width, height, {first, first + pixels.size()}}};
          },
          "width"_a, "height"_a, "pixels"_a);

  nb::class_<ImageProcessor>(module, "ImageProcessor")
      .def(nb::new_([](const EngineOptions& options) {
             return abandonable([options] { return ImageProcessor(options); });
           }),
           "options"_a)
      .def_prop_ro("tile_size", &ImageProcessor::tile_size)
      .def(
          "pixel_values",
          [](const ImageProcessor& self, const AnyImage& given) {
            const auto values = without_gil([&] { return self.pixel_values(given.content); });
            return nb::bytes(values.data(), values.size() * sizeof(float));
          },
          "image"_a);
}

void bind_outputs(nb::module_& module) {
  nb::class_<PositionLogprobs>(module, "PositionLogprobs")
      .def_ro("logprob", &PositionLogprobs::logprob)
      .def_ro("rank", &PositionLogprobs::rank)
      .def_prop_ro("top", as_pairs(&PositionLogprobs::top))
      .def_prop_ro("listed", as_pairs(&PositionLogprobs::listed));

  nb::class_<CompletionOutput>(module, "CompletionOutput")
      .def_ro("index", &CompletionOutput::index)
      .def_ro("text", &CompletionOutput::text)
      .def_ro("token_ids", &CompletionOutput::token_ids)
      .def_ro("logprobs", &CompletionOutput::logprobs)
      .def_prop_ro("finish_reason",
                   [](const CompletionOutput& self) { return name_of(self.finish_reason); })
      .def_ro("stop_reason", &CompletionOutput::stop_reason)
      .def_ro("seed", &CompletionOutput::seed)
      .def_ro("weight_version", &CompletionOutput::weight_version)
      .def_ro("token_weight_versions", &CompletionOutput::token_weight_versions)
      .def_ro("adapter_version", &CompletionOutput::adapter_version)
      .def_ro("token_adapter_versions", &CompletionOutput::token_adapter_versions);

  nb::enum_<RequestStatus>(module, "RequestStatus")
      .value("RUNNING", RequestStatus::kRunning)
      .value("FINISHED", RequestStatus::kFinished)
      .value("FAILED", RequestStatus::kFailed)
      .value("ENGINE_FAILED", RequestStatus::kEngineFailed);

  nb::class_<RequestOutput>(module, "RequestOutput")
      .def_ro("id", &RequestOutput::id)
      .def_ro("status", &RequestOutput::status)
      .def_ro("error", &RequestOutput::error)
      .def_ro("prompt_token_ids", &RequestOutput::prompt_token_ids)
      .def_ro("prompt_logprobs", &RequestOutput::prompt_logprobs)
      .def_ro("num_cached_tokens", &RequestOutput::num_cached_tokens)
      .def_ro("outputs", &RequestOutput::outputs);
}

}  // namespace

bool in_logits_processor() { return is_processing_logits; }

void bind_requests(nb::module_& module) {
  bind_processors(module);
  bind_images(module);
  bind_outputs(module);

  nb::class_<Chat>(module, "Chat")
      .def(nb::init<std::string, std::string, bool, std::string>(), "messages_json"_a,
           "variables_json"_a = "", "add_generation_prompt"_a = true, "chat_template"_a = "");
  nb::class_<Request>(module, "Request")
      .def(nb::new_(&make_request), "prompt"_a, "params"_a, nb::kw_only(), "stream"_a = false,
           "seed_index"_a = nb::none(), "logits_processor"_a = nb::none(),
           "processor_argument"_a = nb::none(), "lora"_a = "", "images"_a = nb::tuple(),
           "lora_source"_a = "");
}

}  // namespace lockstep::python
