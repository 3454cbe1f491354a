#include "base/error.h"
#include "base/os/host.h"
#include "binding/binding.h"
#include "binding/submission.h"
#include "binding/values.h"
#include "fields/engine_options.h"
#include "fields/enum_names.h"
#include "fields/reports.h"

namespace lockstep::python {
namespace {

using OwnedEngine = Owned<Engine>;
using Arrays = std::vector<NamedArray>;
using Report = nb::typed<nb::dict, nb::str, nb::any>;

struct Update {
  /// The last group that shards came from, which must outlive the update.
  nb::object shard_holders;
  Owned<WeightUpdate> transaction;
};

struct Sender {
  GroupMember group;
  Owned<WeightSender> sender;
};

void refuse_in_logits_processor() {
  if (in_logits_processor()) fail<InvalidArgument>("a logits processor must not call the engine");
}

/// A method that may take a lock of the engine's, for which the GIL must be free.
template <typename Method, typename... Args>
auto call(const OwnedEngine& engine, Method method, const Args&... args) {
  refuse_in_logits_processor();
  return without_gil([&] { return std::invoke(method, *engine, args...); });
}

/// Runs `action(comm::Group*)` without the GIL, so that Ctrl-C ends its waits in the group, if any.
template <typename Action>
auto with_group(const GroupMember* group, const Action& action) {
  refuse_in_logits_processor();
  if (group == nullptr) return without_gil([&] { return action(nullptr); });
  return group->membership->wait([&] { return action(&*group->object); });
}

ControlOptions control(RunningRequests running) { return {running, poll_signals}; }

OwnedEngine start_engine(const EngineOptions& options) {
  OwnedEngine engine(abandonable([options] { return std::make_shared<Engine>(options); }));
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

Owned<Submission> submit(const OwnedEngine& engine, std::vector<Request> requests,
                         bool return_errors) {
  refuse_in_logits_processor();
  Owned submission(std::make_shared<Submission>(engine.shared()));
  without_gil([&] { submission->submit(std::move(requests), return_errors); });
  return submission;
}

nb::list generate(const OwnedEngine& engine, std::vector<Request> requests, nb::handle on_output,
                  bool return_errors) {
  const size_t count = requests.size();
  for (Request& request : requests) request.stream = false;
  const Owned<Submission> submission = submit(engine, std::move(requests), return_errors);
  nb::list outputs;
  for (size_t i = 0; i < count; ++i) outputs.append(nb::none());
  while (auto arrival = without_gil([&] { return submission->next(); })) {
    const nb::object output = nb::cast(std::move(arrival->second));
    outputs[arrival->first] = output;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!on_output.is_none()) on_output(arrival->first, output);
  }
  return outputs;
}

std::optional<RequestOutput> next_output(const Owned<Submission>& stream) {
  std::optional<Submission::Arrival> arrival = without_gil([&] { return stream->next(); });
  return arrival ? std::optional(std::move(arrival->second)) : std::nullopt;
}

RequestOutput collect(const Owned<Submission>& stream) {
  RequestOutput total{.id = stream->id(0)};
  while (std::optional<RequestOutput> piece = next_output(stream)) {
    total.append(std::move(*piece));
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return total;
}

Report to_dict(const auto& plan_or_stats) {
  return nb::borrow<Report>(object_of(fields::report_of(plan_or_stats)));
}

/// Python gives an enum by its name.
template <typename T>
void bind_option(nb::class_<EngineOptions>& options, const char* name, T EngineOptions::* member) {
  if constexpr (std::is_enum_v<T>) {
    options.def_prop_rw(
        name, [member](const EngineOptions& self) { return name_of(self.*member); },
        [name, member](EngineOptions& self, std::string_view text) {
          self.*member = parse_named<T>(name, text);
        });
  } else {
    options.def_rw(name, member);
  }
}

void bind_options(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<std::string, int, int, int, std::string, std::string>(), "host"_a, "port"_a,
           "process"_a, "processes"_a, "prefix"_a = "", "secret"_a = "");

  using O = EngineOptions;
  nb::class_<O> bound(module, "EngineOptions");
  bound.def(nb::init<>()).def_rw("rendezvous", &O::rendezvous);
  std::map<std::string_view, std::string_view> aliases;
  const O defaults;
  fields::for_each_row(
      fields::kEngineOptions, defaults, [&](const auto& row, const auto& /*value*/) {
        bind_option(bound, row.name.data(), row.member);  // Each name is a literal, with its NUL.
        if (row.alias.size() > 1) aliases[row.alias] = row.name;
      });
  module.def("option_aliases", [aliases] { return aliases; });

  module.def("allowed_cpus", [] { return allowed_cpus(); });
  module.def("available_memory_bytes", [] { return available_host_memory(); });
  module.def(
      "plan_engine",
      [](const O& options) {
        return to_dict(abandonable([options] { return plan_engine(options); }));
      },
      "options"_a);
  module.def(
      "follow_engine",
      [](const O& options) { run_abandonable([options] { follow_engine(options); }); },
      "options"_a);
}

void bind_update(nb::module_& module) {
  nb::class_<Update>(module, "WeightUpdate")
      .def(
          "put",
          [](Update& self, const Arrays& tensors, const GroupMember* holders) {
            if (holders != nullptr) self.shard_holders = nb::find(*holders);
            with_group(holders, [&](comm::Group* group) {
              self.transaction->put(tensors_of(tensors), group);
            });
          },
          "tensors"_a, "shard_holders"_a = nb::none())
      .def("commit",
           [](const Update& self) {
             const auto* holders =
                 self.shard_holders ? nb::cast<const GroupMember*>(self.shard_holders) : nullptr;
             return with_group(holders, [&](comm::Group*) { return self.transaction->commit(); });
           })
      .def(
          "abandon",
          [](const Update& self, const std::string& cause) {
            without_gil([&] { self.transaction->abandon(cause); });
          },
          "cause"_a);
}

void bind_sender(nb::module_& module) {
  nb::class_<Sender>(module, "WeightSender")
      .def(nb::new_([](const GroupMember& group) {
             return Sender{group, Owned(std::make_shared<WeightSender>(*group.object))};
           }),
           "group"_a)
      .def(
          "put",
          [](const Sender& self, const NamedArray& array) {
            self.group.membership->wait([&] { self.sender->put(array.tensor); });
          },
          "tensor"_a)
      .def("commit",
           [](const Sender& self) { self.group.membership->wait([&] { self.sender->commit(); }); })
      .def(
          "abandon",
          [](const Sender& self, const std::string& cause) {
            self.group.membership->wait([&] { self.sender->abandon(cause); });
          },
          "cause"_a);
}

void bind_generation(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  engine.def(
      "submit", [](Self self, const Request& request) { return submit(self, {request}, false); },
      "request"_a);
  engine.def("generate", generate, "requests"_a, "on_output"_a = nb::none(),
             "return_errors"_a = false);
  engine.def("abort", [](Self self, RequestId id) { call(self, &Engine::abort, id); }, "id"_a);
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
        return self->detokenize(tokens, skip_special_tokens);
      },
      "tokens"_a, "skip_special_tokens"_a = true);
  engine.def(
      "apply_chat_template",
      [](Self self, const Chat& chat, const std::string& lora) {
        return without_gil([&] { return self->apply_chat_template(chat, lora); });
      },
      "chat"_a, "lora"_a = "");
}

void bind_weights(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  const auto running_argument = "running"_a = RunningRequests::kFinish;
  engine.def(
      "update_weights",
      [](Self self, const Arrays& tensors, RunningRequests running, const GroupMember* holders) {
        return with_group(holders, [&](comm::Group* group) {
          return self->update_weights(tensors_of(tensors), control(running), group);
        });
      },
      "tensors"_a, running_argument, "shard_holders"_a = nb::none());
  engine.def(
      "begin_update",
      [](Self self, RunningRequests running) {
        WeightUpdate update = call(self, &Engine::begin_update, control(running));
        return Update{{}, Owned(std::make_shared<WeightUpdate>(std::move(update)))};
      },
      running_argument);
  engine.def(
      "update_weights_from_disk",
      [](Self self, const std::string& model, RunningRequests running,
         const std::string& revision) {
        return call(self, &Engine::update_weights_from_disk, model, control(running), revision);
      },
      "model"_a, running_argument, "revision"_a = "main");
  engine.def("model_commit", [](Self self) { return call(self, &Engine::model_commit); });
  engine.def(
      "receive_weights",
      [](Self self, const GroupMember& from, int src, RunningRequests running) {
        return with_group(&from, [&](comm::Group* group) {
          return self->receive_weights(*group, src, control(running));
        });
      },
      "group"_a, "src"_a = 0, running_argument);
  engine.def("weight_version", [](Self self) { return call(self, &Engine::weight_version); });
  engine.def("weights_digest", [](Self self) { return call(self, &Engine::weights_digest); });
}

void bind_adapters(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  using Text = const std::string&;
  const auto running_argument = "running"_a = RunningRequests::kFinish;
  engine.def(
      "load_adapter",
      [](Self self, Text name, Text source, RunningRequests running) {
        return call(self, &Engine::load_adapter, name, source, control(running));
      },
      "name"_a, "source"_a, running_argument);
  engine.def(
      "update_adapter",
      [](Self self, Text name, Text config_json, const Arrays& tensors, RunningRequests running,
         const GroupMember* holders) {
        return with_group(holders, [&](comm::Group* group) {
          const std::vector<NamedTensor> named = tensors_of(tensors);
          return self->update_adapter(name, {config_json, named}, control(running), group);
        });
      },
      "name"_a, "config_json"_a, "tensors"_a, running_argument, "shard_holders"_a = nb::none());
  engine.def(
      "remove_adapter",
      [](Self self, Text name, RunningRequests running) {
        call(self, &Engine::remove_adapter, name, control(running));
      },
      "name"_a, running_argument);
  engine.def("adapters", [](Self self) {
    const nb::handle dict(&PyDict_Type);
    nb::dict by_name;
    for (const AdapterInfo& adapter : call(self, &Engine::adapters)) {
      by_name[nb::cast(adapter.name)] =
          dict("version"_a = adapter.version, "source"_a = adapter.source,
               "max_rank"_a = adapter.max_rank, "parameters"_a = adapter.parameters);
    }
    return by_name;
  });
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
  engine.def("plan", [](Self self) { return to_dict(self->plan()); });
  engine.def("seed", [](Self self) { return self->seed(); });
  engine.def("stats", [](Self self) { return to_dict(call(self, &Engine::stats)); });
  engine.def("check_health", [](Self self) { call(self, &Engine::check_health); });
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
  bind_options(module);
  bind_update(module);
  bind_sender(module);
  nb::class_<Owned<Submission>>(module, "OutputStream")
      .def_prop_ro("id", [](const Owned<Submission>& self) { return self->id(0); })
      .def("next", next_output)
      .def("collect", collect);

  nb::class_<OwnedEngine> engine(module, "Engine");
  bind_life_cycle(engine);
  bind_generation(engine);
  bind_weights(engine);
  bind_adapters(engine);
}

}  // namespace lockstep::python
