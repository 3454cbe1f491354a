// Updates of weights and adapters, on the engine's side and a trainer's, and their digests.

#include <list>

#include "binding/engine.h"
#include "binding/values.h"
#include "fields/enum_names.h"
#include "lockstep/adapters.h"

namespace lockstep::python {
namespace {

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

std::vector<NamedTensor> tensors_of(const std::vector<NamedArray>& arrays) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(arrays.size());
  for (const NamedArray& array : arrays) tensors.push_back(array.tensor);
  return tensors;
}

auto running_argument() { return "running"_a = RunningRequests::kFinish; }

/// Runs `action(comm::Group*)` without the GIL, so that Ctrl-C ends its waits in the group, if any.
template <typename Action>
auto with_group(const GroupMember* group, const Action& action) {
  refuse_in_logits_processor();
  if (group == nullptr) return without_gil([&] { return action(nullptr); });
  return group->membership->wait([&] { return action(&*group->object); });
}

// Each adapter is its config's text and its tensors.
std::string digest_arrays(const Arrays& tensors, std::string_view dtype,
                          std::string_view quantization, std::string_view quantization_config,
                          const std::map<std::string, std::pair<std::string, Arrays>>& adapters) {
  std::list<std::vector<NamedTensor>> held;
  std::map<std::string, AdapterTensors> views;
  for (const auto& [name, adapter] : adapters)
    views[name] = {adapter.first, held.emplace_back(tensors_of(adapter.second))};
  const auto method = parse_named<Quantization>("quantization", quantization);
  return without_gil(
      [&] { return digest(tensors_of(tensors), views, dtype, method, quantization_config); });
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

void bind_engine_updates(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  engine.def(
      "update_weights",
      [](Self self, const Arrays& tensors, RunningRequests running, const GroupMember* holders) {
        return with_group(holders, [&](comm::Group* group) {
          return self->update_weights(tensors_of(tensors), control(running), group);
        });
      },
      "tensors"_a, running_argument(), "shard_holders"_a = nb::none());
  engine.def(
      "begin_update",
      [](Self self, RunningRequests running) {
        WeightUpdate update = call(self, &Engine::begin_update, control(running));
        return Update{{}, Owned(std::make_shared<WeightUpdate>(std::move(update)))};
      },
      running_argument());
  engine.def(
      "update_weights_from_disk",
      [](Self self, const std::string& model, RunningRequests running,
         const std::string& revision) {
        return call(self, &Engine::update_weights_from_disk, model, control(running), revision);
      },
      "model"_a, running_argument(), "revision"_a = "main");
  engine.def("model_commit", [](Self self) { return call(self, &Engine::model_commit); });
  engine.def(
      "receive_weights",
      [](Self self, const GroupMember& from, int src, RunningRequests running) {
        return with_group(&from, [&](comm::Group* group) {
          return self->receive_weights(*group, src, control(running));
        });
      },
      "group"_a, "src"_a = 0, running_argument());
  engine.def("weight_version", [](Self self) { return call(self, &Engine::weight_version); });
  engine.def("weights_digest", [](Self self) { return call(self, &Engine::weights_digest); });
}

void bind_adapters(nb::class_<OwnedEngine>& engine) {
  using Self = const OwnedEngine&;
  using Text = const std::string&;
  engine.def(
      "load_adapter",
      [](Self self, Text name, Text source, RunningRequests running) {
        return call(self, &Engine::load_adapter, name, source, control(running));
      },
      "name"_a, "source"_a, running_argument());
  engine.def(
      "update_adapter",
      [](Self self, Text name, Text config_json, const Arrays& tensors, RunningRequests running,
         const GroupMember* holders) {
        return with_group(holders, [&](comm::Group* group) {
          const std::vector<NamedTensor> named = tensors_of(tensors);
          return self->update_adapter(name, {config_json, named}, control(running), group);
        });
      },
      "name"_a, "config_json"_a, "tensors"_a, running_argument(), "shard_holders"_a = nb::none());
  engine.def(
      "remove_adapter",
      [](Self self, Text name, RunningRequests running) {
        call(self, &Engine::remove_adapter, name, control(running));
      },
      "name"_a, running_argument());
  engine.def("adapters", [](Self self) {
    std::map<std::string, Dict> by_name;
    for (const AdapterInfo& adapter : call(self, &Engine::adapters)) {
      by_name[adapter.name] = dict_of({{"version", adapter.version},
                                       {"source", adapter.source},
                                       {"max_rank", adapter.max_rank},
                                       {"parameters", adapter.parameters}});
    }
    return by_name;
  });
}

}  // namespace

void bind_weights(nb::module_& module, nb::class_<OwnedEngine>& engine) {
  bind_update(module);
  bind_sender(module);
  bind_engine_updates(engine);
  bind_adapters(engine);
  module.def("digest", digest_arrays, "tensors"_a, "dtype"_a, "quantization"_a,
             "quantization_config"_a, "adapters"_a);
}

}  // namespace lockstep::python
