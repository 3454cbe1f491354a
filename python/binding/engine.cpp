// Starting an engine, running requests on it, putting it to sleep and ending it.

#include "binding/engine.h"

#include "base/os/fd.h"
#include "base/os/host.h"
#include "binding/submission.h"
#include "binding/values.h"
#include "fields/reports.h"

namespace lockstep::python {
namespace {

// Ray must be asked by this process, whose job, runtime environment and placement group count.
std::shared_ptr<Fd> connect_to_ray(EngineOptions& options) {
  if (options.distributed_executor_backend != ExecutorBackend::kRay) return nullptr;
  options.ray_socket =
      nb::cast<int>(nb::module_::import_("lockstep._ray.launcher").attr("start")());
  close_first_at_exit();
  return std::make_shared<Fd>(*options.ray_socket);
}

OwnedEngine start_engine(EngineOptions options) {
  const std::shared_ptr<Fd> ray_socket =
      connect_to_ray(options);  // The start may outlive this call.
  OwnedEngine engine(
      abandonable([options, ray_socket] { return std::make_shared<Engine>(options); }));
  engine->poll_while_waiting_for_replicas(poll_signals);
  close_at_exit(engine.shared(), [](void* self) {
    try {
      static_cast<Engine*>(self)->shutdown();
    } catch (const nb::python_error&) {
      return;  // Ctrl-C has ended this wait, and the exit goes on.
    }
  });
  return engine;
}

using OnOutput = nb::typed<nb::callable, void(size_t, RequestOutput)>;

/// Calls `on_output` on this thread, with the index and the output of each request that ends. Any
/// exception aborts them all. With `return_errors`, a request that the engine refuses has an output
/// too, which has failed.
void generate(const OwnedEngine& engine, std::vector<Request> requests, const OnOutput& on_output,
              bool return_errors) {
  refuse_in_logits_processor();
  const Owned submission(std::make_shared<Submission>(engine.shared()));
  without_gil([&] { submission->submit(std::move(requests), return_errors); });
  while (auto arrival = without_gil([&] { return submission->next(); })) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    on_output(arrival->first, std::move(arrival->second));
  }
}

/// What a process can ask or do without an engine of its own.
void bind_functions(nb::module_& module) {
  module.def("allowed_cpus", [] { return allowed_cpus(); });
  module.def("available_memory_bytes", [] { return available_host_memory(); });
  module.def(
      "plan_engine",
      [](const EngineOptions& options) {
        return dict_of(fields::report_of(abandonable([options] { return plan_engine(options); })));
      },
      "options"_a);
  module.def(
      "follow_engine",
      [](const EngineOptions& options) { run_abandonable([options] { follow_engine(options); }); },
      "options"_a);
  module.def(
      "run_placed_rank",
      [](int rank, const nb::bytes& assignment) {
        return without_gil(
            [&, bytes = view_of(assignment)] { return run_placed_rank(rank, bytes); });
      },
      "rank"_a, "assignment"_a);
}

void bind_generation(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  engine.def("generate", generate, "requests"_a, "on_output"_a, "return_errors"_a);
  engine.def(
      "tokenize",
      [](Self self, std::string_view text, bool add_special_tokens) {
        return without_gil([&] { return self->tokenize(text, add_special_tokens); });
      },
      "text"_a, "add_special_tokens"_a = true);
  engine.def("tokenizer_info", [](Self self) {
    const TokenizerInfo info = self->tokenizer_info();
    return std::map<std::string, std::string>{{"chat_template", info.chat_template},
                                              {"stages_json", info.stages_json}};
  });
  engine.def(
      "detokenize",
      [](Self self, const std::vector<TokenId>& tokens, bool skip_special_tokens) {
        const auto decode = [&] { return self->detokenize(tokens, skip_special_tokens); };
        // Log-probabilities name their tokens one by one, and a busy GIL is slow to come back.
        return tokens.size() > 1 ? without_gil(decode) : decode();
      },
      "tokens"_a, "skip_special_tokens"_a = true);
  engine.def(
      "apply_chat_template",
      [](Self self, const Chat& chat, const std::string& lora) {
        return without_gil([&] { return self->apply_chat_template(chat, lora); });
      },
      "chat"_a, "lora"_a = "");
}

void bind_life_cycle(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  engine.def(nb::new_(&start_engine), "options"_a);
  engine.def(
      "sleep",
      [](Self self, int level, bool weights, bool kv_cache, RunningRequests running) {
        call(self, &Engine::sleep, level, MemoryTags{weights, kv_cache}, control(running));
      },
      "level"_a = 1, "weights"_a = true, "kv_cache"_a = true,
      "running"_a = RunningRequests::kFinish);
  engine.def(
      "wake_up",
      [](Self self, bool weights, bool kv_cache) {
        call(self, &Engine::wake_up, MemoryTags{weights, kv_cache});
      },
      "weights"_a = true, "kv_cache"_a = true);
  engine.def("is_sleeping", [](Self self) { return call(self, &Engine::is_sleeping); });
  engine.def("reset_prefix_cache", [](Self self) { call(self, &Engine::reset_prefix_cache); });
  engine.def("plan", [](Self self) { return dict_of(fields::report_of(self->plan())); });
  engine.def("stats",
             [](Self self) { return dict_of(fields::report_of(call(self, &Engine::stats))); });
  engine.def("check_serving", [](Self self) { call(self, &Engine::check_serving); });
  engine.def("shutdown", [](Self self) {
    // A forked child leaves the `with` block of its parent's engine too.
    if (!self.is_inherited()) call(self, &Engine::shutdown);
  });
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::enum_<RunningRequests>(module, "RunningRequests")
      .value("FINISH", RunningRequests::kFinish)
      .value("ABORT", RunningRequests::kAbort)
      .value("KEEP", RunningRequests::kKeep);
  bind_functions(module);
  nb::class_<OwnedEngine> engine(module, "Engine");
  bind_life_cycle(engine);
  bind_generation(engine);
  bind_event_loop(module, engine);
  bind_weights(module, engine);
}

}  // namespace lockstep::python
