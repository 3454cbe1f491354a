// Logits processors: Python's functions, which the engine calls, and the built-in ones.

#include <cstring>

#include "base/error.h"
#include "binding/binding.h"

namespace lockstep::python {
namespace {

thread_local bool is_processing_logits = false;

/// Python's LogitsRow, which may outlive the call.
struct Row {
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
  nb::any argument;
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
    samples.append(
        Row{{row.prompt.begin(), row.prompt.end()},
            {row.output.begin(), row.output.end()},
            nb::borrow<nb::any>(row.argument != nullptr ? unshare(row.argument) : nb::none())});
  }
  try {
    function(Array::of(logits), samples);
  } catch (const nb::python_error& error) {
    const nb::object text = nb::str(error.value()).attr("encode")("utf-8", "backslashreplace");
    fail("{}: {}", nb::type_name(error.type()).c_str(), nb::bytes(text).c_str());
  }
}

/// `function` changes float32 logits [rows, vocabulary] in place, on a thread of the engine. If it
/// raises, the requests of that call fail with "TypeName: text" in their error.
Processor wrap_processor(nb::typed<nb::callable, void(Array, std::vector<Row>)> function) {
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

}  // namespace

bool in_logits_processor() { return is_processing_logits; }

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

}  // namespace lockstep::python
