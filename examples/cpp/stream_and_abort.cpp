// stream_and_abort [MODEL]: streams one answer from two ranks, and aborts another half-way.

#include <lockstep/engine.h>

#include <iostream>

namespace {

void stream_an_answer(lockstep::Engine& engine) {
  lockstep::OutputStream stream = engine.submit({
      .prompt = lockstep::Chat::of({{"user", "Why is the sky blue?"}}),
      .params = {.temperature = 0, .max_tokens = 32},
      .stream = true,
  });
  while (const auto piece = stream.next()) {
    for (const auto& sample : piece->outputs) std::cout << sample.text << std::flush;
  }
  std::cout << '\n';
}

void abort_a_story(lockstep::Engine& engine) {
  lockstep::OutputStream stream = engine.submit({
      .prompt = "Once upon a time",
      .params = {.max_tokens = 8000, .ignore_eos = true},
      .stream = true,
  });
  lockstep::RequestOutput story = stream.next().value();
  engine.abort(stream.id());
  story.append(stream.collect());

  const lockstep::CompletionOutput& sample = story.outputs.at(0);
  const bool aborted = sample.finish_reason == lockstep::FinishReason::kAbort;
  std::cout << (aborted ? "aborted" : "finished") << " after " << sample.token_ids.size()
            << " tokens\n";
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::EngineOptions options;
  if (argc > 1) options.model = argv[1];
  options.tensor_parallel_size = 2;
  try {
    lockstep::Engine engine(options);
    stream_an_answer(engine);
    abort_a_story(engine);
  } catch (const lockstep::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
