#include "base/error.h"
#include "base/os/host.h"
#include "binding/binding.h"
#include "binding/submission.h"

namespace lockstep::python {
namespace {

using OwnedEngine = Owned<Engine>;
using Arrays = std::vector<NamedArray>;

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

nb::object to_dict(const EnginePlan& plan) {
  const nb::handle dict(&PyDict_Type);
  nb::list ranks;
  for (const RankPlan& rank : plan.ranks) {
    ranks.append(dict("query_heads"_a = rank.query_heads, "kv_heads"_a = rank.kv_heads,
                      "weight_bytes"_a = rank.weight_bytes, "expert_bytes"_a = rank.expert_bytes,
                      "adapter_bytes"_a = rank.adapter_bytes,
                      "kv_bytes_per_token"_a = rank.kv_bytes_per_token,
                      "scratch_bytes"_a = rank.scratch_bytes));
  }
  return dict("model_path"_a = plan.model_path, "architecture"_a = plan.architecture,
              "dtype"_a = plan.dtype, "platform"_a = plan.platform,
              "ranks_per_device"_a = plan.ranks_per_device, "kernel_set"_a = plan.kernel_set,
              "keeps_same_bits"_a = plan.keeps_same_bits,
              "available_bytes"_a = plan.available_bytes, "parameters"_a = plan.parameters,
              "vocab_size"_a = plan.vocab_size, "max_model_len"_a = plan.max_model_len,
              "kv_cache_tokens"_a = plan.kv_cache_tokens, "takes_images"_a = plan.takes_images,
              "chat_template_time"_a = plan.chat_template_time, "threads"_a = plan.threads,
              "ranks"_a = ranks);
}

nb::object to_dict(const EngineStats& stats) {
  const nb::handle dict(&PyDict_Type);
  return dict(
      "steps"_a = stats.steps, "prompt_tokens"_a = stats.prompt_tokens,
      "generated_tokens"_a = stats.generated_tokens, "computed_tokens"_a = stats.computed_tokens,
      "cached_tokens"_a = stats.cached_tokens, "encoded_tiles"_a = stats.encoded_tiles,
      "prefill_chunks"_a = stats.prefill_chunks, "preemptions"_a = stats.preemptions,
      "kv_tokens_in_use"_a = stats.kv_tokens_in_use, "peak_kv_tokens"_a = stats.peak_kv_tokens,
      "requests_per_replica"_a = stats.requests_per_replica,
      "accepted_drafts"_a = stats.accepted_drafts, "rejected_drafts"_a = stats.rejected_drafts,
      "acceptance_rate"_a = stats.acceptance_rate(), "rebalances"_a = stats.experts.rebalances,
      "moved_experts"_a = stats.experts.moved_experts,
      "expert_load_per_rank"_a = stats.experts.load_per_rank,
      "expert_load"_a = stats.experts.load_per_expert);
}

void bind_enums(nb::module_& module) {
  nb::enum_<LogprobsMode>(module, "LogprobsMode")
      .value("RAW", LogprobsMode::kRaw)
      .value("TEMPERATURE", LogprobsMode::kTemperature)
      .value("PROCESSED", LogprobsMode::kProcessed);
  nb::enum_<GenerationConfig>(module, "GenerationConfig")
      .value("AUTO", GenerationConfig::kAuto)
      .value("MODEL", GenerationConfig::kModel)
      .value("NEUTRAL", GenerationConfig::kNeutral);
  nb::enum_<LoadFormat>(module, "LoadFormat")
      .value("AUTO", LoadFormat::kAuto)
      .value("DUMMY", LoadFormat::kDummy);
  nb::enum_<Quantization>(module, "Quantization")
      .value("NONE", Quantization::kNone)
      .value("INT8", Quantization::kInt8);
  nb::enum_<SpeculativeMethod>(module, "SpeculativeMethod")
      .value("NONE", SpeculativeMethod::kNone)
      .value("MTP", SpeculativeMethod::kMtp)
      .value("NGRAM", SpeculativeMethod::kNgram);
  nb::enum_<RunningRequests>(module, "RunningRequests")
      .value("FINISH", RunningRequests::kFinish)
      .value("ABORT", RunningRequests::kAbort)
      .value("KEEP", RunningRequests::kKeep);
}

void bind_options(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<std::string, int, int, int, std::string, std::string>(), "host"_a, "port"_a,
           "process"_a, "processes"_a, "prefix"_a = "", "secret"_a = "");

  using O = EngineOptions;
  nb::class_<O>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("model", &O::model)
      .def_rw("revision", &O::revision)
      .def_rw("dtype", &O::dtype)
      .def_rw("quantization", &O::quantization)
      .def_rw("load_format", &O::load_format)
      .def_rw("seed", &O::seed)
      .def_rw("seed_stream", &O::seed_stream)
      .def_rw("logprobs_mode", &O::logprobs_mode)
      .def_rw("generation_config", &O::generation_config)
      .def_rw("tensor_parallel_size", &O::tensor_parallel_size)
      .def_rw("data_parallel_size", &O::data_parallel_size)
      .def_rw("expert_tensor_parallel_size", &O::expert_tensor_parallel_size)
      .def_rw("threads", &O::threads)
      .def_rw("max_model_len", &O::max_model_len)
      .def_rw("max_num_seqs", &O::max_num_seqs)
      .def_rw("max_num_batched_tokens", &O::max_num_batched_tokens)
      .def_rw("kv_cache_tokens", &O::kv_cache_tokens)
      .def_rw("gpu_memory_utilization", &O::gpu_memory_utilization)
      .def_rw("enable_prefix_caching", &O::enable_prefix_caching)
      .def_rw("enforce_eager", &O::enforce_eager)
      .def_rw("enable_eplb", &O::enable_eplb)
      .def_rw("num_redundant_experts", &O::num_redundant_experts)
      .def_rw("eplb_interval", &O::eplb_interval)
      .def_rw("speculative_method", &O::speculative_method)
      .def_rw("num_speculative_tokens", &O::num_speculative_tokens)
      .def_rw("lora_modules", &O::lora_modules)
      .def_rw("chat_template", &O::chat_template)
      .def_rw("chat_template_time", &O::chat_template_time)
      .def_rw("allowed_local_media_path", &O::allowed_local_media_path)
      .def_rw("allowed_media_domains", &O::allowed_media_domains)
      .def_rw("trace", &O::trace)
      .def_rw("platform", &O::platform)
      .def_rw("first_device", &O::first_device)
      .def_rw("backend", &O::backend)
      .def_rw("external_launcher", &O::external_launcher)
      .def_rw("rendezvous", &O::rendezvous)
      .def_rw("timeout", &O::timeout);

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
  bind_enums(module);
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
