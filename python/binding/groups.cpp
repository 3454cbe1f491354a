#include <numeric>

#include "base/error.h"
#include "binding/binding.h"
#include "lockstep/comm/coordinator.h"
#include "lockstep/platform_backends.h"

namespace lockstep::python {
namespace {

using comm::Coordinator;
using comm::Group;
using comm::MessageQueue;
using World = Owned<Membership>;
using QueueMember = Member<MessageQueue>;
using CoordinatorMember = Member<Coordinator>;
using Sizes = std::vector<int64_t>;
using Ranks = std::vector<int>;
using ArrayDict = std::map<std::string, Array>;

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

comm::TensorViewDict view_of(const ArrayDict& arrays) {
  comm::TensorViewDict views;
  for (const auto& [name, array] : arrays) views.emplace(name, array.view);
  return views;
}

nb::bytes to_python(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }
Array to_python(const comm::Tensor& tensor) { return Array::of(tensor); }

ArrayDict to_python(const comm::TensorDict& tensors) {
  ArrayDict arrays;
  for (const auto& [name, tensor] : tensors) arrays.emplace(name, Array::of(tensor));
  return arrays;
}

template <typename T>
nb::object to_python(const std::optional<T>& item) {
  return item ? nb::cast(to_python(*item)) : nb::none();
}

template <typename T>
nb::list to_python(const std::vector<T>& items) {
  nb::list list;
  for (const T& item : items) list.append(to_python(item));
  return list;
}

template <typename T, typename... Args>
Member<T> make_member(const World& world, const Args&... args) {
  comm::World& job = world->world();
  return {world, Owned(world->wait([&] { return std::make_shared<T>(job, args...); }))};
}

/// A coordinator's group or queue, which keeps the coordinator alive.
template <typename T>
auto part(T& (Coordinator::*method)()) {
  return [method](const CoordinatorMember& self) {
    T* const object = &((*self.object).*method)();
    return Member<T>{self.membership, Owned(std::shared_ptr<T>(self.object.shared(), object))};
  };
}

/// For a method that never waits.
template <typename T, typename Result>
auto getter(Result (T::*method)() const) {
  return [method](const Member<T>& self) { return ((*self.object).*method)(); };
}

/// Python's GroupOptions. The platform is made late, since its device may depend on the world.
struct GroupChoice {
  std::string backend;
  BackendOptions backend_options;
  std::string platform;
  std::optional<int> device;

  comm::GroupOptions resolve(const World& world) const {
    // Equal groups share a backend, whichever of them made it, so a platform stays for good.
    static auto& made = *new std::map<std::pair<std::string, int>, comm::GroupOptions>;
    const int index = device.value_or(world->world().device_index());
    const std::pair key(platform, index);
    if (!made.contains(key)) {
      made.emplace(
          key, without_gil([&] { return platform_backends({.name = platform, .device = index}); }));
    }
    const comm::GroupOptions& preferred = made.at(key);
    return {backend == "auto" ? preferred.backend : backend, backend_options,
            preferred.create_backend};
  }
};

GroupMember make_group(const World& world, const Ranks& ranks, const std::string& name,
                       const GroupChoice& choice) {
  return make_member<Group>(world, ranks, name, choice.resolve(world));
}

// Unlike Group::stateless(), this can be interrupted.
GroupMember make_stateless_group(const comm::WorldOptions& world_options,
                                 const GroupChoice& choice) {
  const World world = Membership::join(world_options);
  Ranks everybody(world_options.size);
  std::iota(everybody.begin(), everybody.end(), 0);
  try {
    GroupMember group = make_group(world, everybody, "stateless", choice);
    group.owns_world = true;
    return group;
  } catch (const InvalidArgument& error) {
    // The others may be waiting for a member that has no such platform or device.
    world->world().fail(fmt::format("rank {}: {}", world_options.rank, error.what()));
    throw;
  }
}

void bind_store(nb::module_& module) {
  using Server = Owned<std::optional<comm::StoreServer>>;
  nb::class_<Server>(module, "StoreServer")
      .def(nb::new_([](const std::string& host, int port, const std::string& secret) {
             return Server(std::make_shared<std::optional<comm::StoreServer>>(std::in_place, host,
                                                                              port, secret));
           }),
           "host"_a = "127.0.0.1", "port"_a = 0, "secret"_a = "")
      .def_prop_ro("port",
                   [](const Server& self) {
                     if (!*self) fail<InvalidArgument>("the store is closed");
                     return (*self)->port();
                   })
      .def("close", [](const Server& self) {
        if (!self.is_inherited()) self->reset();
      });
}

void bind_world(nb::module_& module) {
  using comm::WorldOptions;
  nb::class_<WorldOptions>(module, "WorldOptions")
      .def(nb::init<>())
      .def_rw("host", &WorldOptions::host)
      .def_rw("port", &WorldOptions::port)
      .def_rw("rank", &WorldOptions::rank)
      .def_rw("size", &WorldOptions::size)
      .def_prop_rw(
          "timeout", [](const WorldOptions& self) { return self.timeout.count(); },
          [](WorldOptions& self, double seconds) { self.timeout = comm::Seconds(seconds); })
      .def_rw("prefix", &WorldOptions::prefix)
      .def_rw("secret", &WorldOptions::secret)
      .def_rw("serve_store", &WorldOptions::serve_store);

  nb::class_<comm::Launch>(module, "Launch")
      .def_ro("launcher", &comm::Launch::launcher)
      .def_ro("local_rank", &comm::Launch::local_rank)
      .def_ro("local_size", &comm::Launch::local_size)
      .def_ro("tells_local_size", &comm::Launch::tells_local_size)
      .def_prop_ro("world", [](const comm::Launch& self) { return self.world; });
  module.def("read_launch_environment", comm::read_launch_environment);

  nb::class_<World>(module, "World")
      .def(nb::new_(&Membership::join), "options"_a)
      .def_prop_ro("rank", [](const World& self) { return self->world().rank(); })
      .def_prop_ro("size", [](const World& self) { return self->world().size(); })
      .def("local_ranks", [](const World& self) { return self->world().local_ranks(); })
      .def("device_index", [](const World& self) { return self->world().device_index(); })
      .def(
          "describe", [](const World& self, int rank) { return self->world().describe(rank); },
          "rank"_a)
      .def("communicator_count",
           [](const World& self) {
             return without_gil([&] { return self->world().communicator_count(); });
           })
      .def(
          "fail", [](const World& self, const std::string& cause) { self->world().fail(cause); },
          "cause"_a)
      .def("failure", [](const World& self) { return self->world().failure(); })
      .def("close", [](const World& self) {
        if (!self.is_inherited()) without_gil([&] { self->close(); });
      });
}

void bind_tensor_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "all_reduce",
      [](Self self, const Array& input, ReduceOp op) {
        return to_python(self.call(&Group::all_reduce, input.view, op));
      },
      "input"_a, "op"_a);
  group.def(
      "all_gather",
      [](Self self, const Array& input, int dim, const Sizes& sizes) {
        return to_python(self.call(&Group::all_gather, input.view, dim, sizes));
      },
      "input"_a, "dim"_a, "sizes"_a);
  group.def(
      "gather",
      [](Self self, const Array& input, int dst, int dim, const Sizes& sizes) {
        return to_python(self.call(&Group::gather, input.view, dst, dim, sizes));
      },
      "input"_a, "dst"_a, "dim"_a, "sizes"_a);
  group.def(
      "reduce_scatter",
      [](Self self, const Array& input, int dim, ReduceOp op, const Sizes& sizes) {
        return to_python(self.call(&Group::reduce_scatter, input.view, dim, op, sizes));
      },
      "input"_a, "dim"_a, "op"_a, "sizes"_a);
  group.def(
      "all_to_all",
      [](Self self, const Array& input, int scatter_dim, int gather_dim, const Sizes& scatter_sizes,
         const Sizes& gather_sizes) {
        return to_python(self.call(&Group::all_to_all, input.view, scatter_dim, gather_dim,
                                   scatter_sizes, gather_sizes));
      },
      "input"_a, "scatter_dim"_a, "gather_dim"_a, "scatter_sizes"_a, "gather_sizes"_a);
  group.def(
      "broadcast",
      [](Self self, const Array& tensor, int src) {
        const bool only_reads = self.object->rank() == src;
        self.call(&Group::broadcast, only_reads ? tensor.view : tensor.writable_view(), src);
      },
      "tensor"_a, "src"_a = 0);
  group.def("barrier", [](Self self) { self.call(&Group::barrier); });
  group.def(
      "send",
      [](Self self, const Array& tensor, int dst) { self.call(&Group::send, tensor.view, dst); },
      "tensor"_a, "dst"_a);
  group.def(
      "recv",
      [](Self self, const Array& tensor, int src) {
        self.call(&Group::recv, tensor.writable_view(), src);
      },
      "tensor"_a, "src"_a);
}

void bind_bytes_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "broadcast_bytes",
      [](Self self, const nb::bytes& data, int src) {
        return to_python(self.call(&Group::broadcast_bytes, view_of(data), src));
      },
      "data"_a, "src"_a = 0);
  group.def(
      "all_gather_bytes",
      [](Self self, const nb::bytes& data) {
        return to_python(self.call(&Group::all_gather_bytes, view_of(data)));
      },
      "data"_a);
  group.def(
      "gather_bytes",
      [](Self self, const nb::bytes& data, int dst) {
        return to_python(self.call(&Group::gather_bytes, view_of(data), dst));
      },
      "data"_a, "dst"_a = 0);
  group.def(
      "send_bytes",
      [](Self self, const nb::bytes& data, int dst) {
        self.call(&Group::send_bytes, view_of(data), dst);
      },
      "data"_a, "dst"_a);
  group.def(
      "recv_bytes",
      [](Self self, int src) { return to_python(self.call(&Group::recv_bytes, src)); }, "src"_a);
}

void bind_dictionary_calls(nb::class_<GroupMember>& group) {
  using Self = const GroupMember&;
  group.def(
      "broadcast_tensors",
      [](Self self, const ArrayDict& tensors, int src) {
        return to_python(self.call(&Group::broadcast_tensors, view_of(tensors), src));
      },
      "tensors"_a, "src"_a = 0);
  group.def(
      "gather_tensors",
      [](Self self, const ArrayDict& tensors, int dst) {
        return to_python(self.call(&Group::gather_tensors, view_of(tensors), dst));
      },
      "tensors"_a, "dst"_a = 0);
  group.def(
      "send_tensors",
      [](Self self, const ArrayDict& tensors, int dst) {
        self.call(&Group::send_tensors, view_of(tensors), dst);
      },
      "tensors"_a, "dst"_a);
  group.def(
      "recv_tensors",
      [](Self self, int src) { return to_python(self.call(&Group::recv_tensors, src)); }, "src"_a);
}

void bind_group(nb::module_& module) {
  nb::enum_<ReduceOp>(module, "ReduceOp")
      .value("SUM", ReduceOp::kSum)
      .value("MIN", ReduceOp::kMin)
      .value("MAX", ReduceOp::kMax)
      .value("PRODUCT", ReduceOp::kProduct);

  nb::class_<GroupChoice>(module, "GroupOptions")
      .def(nb::init<std::string, BackendOptions, std::string, std::optional<int>>(),
           "backend"_a = "auto", "backend_options"_a = BackendOptions(), "platform"_a = "cpu",
           "device"_a = nb::none());

  nb::class_<GroupMember> group(module, "Group");
  group.def(nb::new_(&make_group), "world"_a, "ranks"_a, "name"_a, "options"_a)
      .def_static("stateless", make_stateless_group, "world"_a, "options"_a)
      .def_prop_ro("rank", getter(&Group::rank))
      .def_prop_ro("size", getter(&Group::size))
      .def_prop_ro("ranks", getter(&Group::ranks))
      .def_prop_ro("name", getter(&Group::name))
      .def_prop_ro("backend", getter(&Group::backend_name))
      .def("recent_calls", [](const GroupMember& self) { return self.call(&Group::recent_calls); })
      .def("close", &GroupMember::close);
  bind_tensor_calls(group);
  bind_bytes_calls(group);
  bind_dictionary_calls(group);
}

void bind_queue(nb::module_& module) {
  const comm::QueueOptions defaults;
  nb::class_<QueueMember>(module, "MessageQueue")
      .def(nb::new_([](const World& world, int writer, const Ranks& readers,
                       const std::string& name, int slots, size_t slot_bytes) {
             return make_member<MessageQueue>(world, writer, readers, name,
                                              comm::QueueOptions{slots, slot_bytes});
           }),
           "world"_a, "writer"_a, "readers"_a, "name"_a, "slots"_a = defaults.slots,
           "slot_bytes"_a = defaults.slot_bytes)
      .def(
          "write",
          [](const QueueMember& self, const nb::bytes& message) {
            self.call(&MessageQueue::write, view_of(message));
          },
          "message"_a)
      .def("read",
           [](const QueueMember& self) { return to_python(self.call(&MessageQueue::read)); })
      .def("close", &QueueMember::close);
}

void bind_coordinator(nb::module_& module) {
  using Self = const CoordinatorMember&;
  nb::class_<CoordinatorMember>(module, "Coordinator")
      .def(nb::new_([](const World& world, const comm::RankLists& group_ranks,
                       const std::string& name, int local_rank, const GroupChoice& device,
                       bool use_device_communicator, bool use_message_queue) {
             const comm::CoordinatorOptions options{name, local_rank, device.resolve(world),
                                                    use_device_communicator, use_message_queue};
             return make_member<Coordinator>(world, group_ranks, options);
           }),
           "world"_a, "group_ranks"_a, "name"_a, "local_rank"_a, "device"_a,
           "use_device_communicator"_a, "use_message_queue"_a)
      .def_prop_ro("unique_name", getter(&Coordinator::unique_name))
      .def_prop_ro("size", getter(&Coordinator::size))
      .def_prop_ro("rank_in_group", getter(&Coordinator::rank_in_group))
      .def_prop_ro("local_rank", getter(&Coordinator::local_rank))
      .def_prop_ro("rank", getter(&Coordinator::rank))
      .def_prop_ro("ranks", getter(&Coordinator::ranks))
      .def_prop_ro("first_rank", getter(&Coordinator::first_rank))
      .def_prop_ro("last_rank", getter(&Coordinator::last_rank))
      .def_prop_ro("next_rank", getter(&Coordinator::next_rank))
      .def_prop_ro("previous_rank", getter(&Coordinator::previous_rank))
      .def("host_group", part(&Coordinator::host_group))
      .def("device_group", part(&Coordinator::device_group))
      .def("queue", part(&Coordinator::queue))
      .def("check_device_calls", [](Self self) { self.call(&Coordinator::check_device_calls); })
      .def("suspend", [](Self self) { return self.call(&Coordinator::suspend); })
      .def("resume", [](Self self) { return self.call(&Coordinator::resume); })
      .def("close", &CoordinatorMember::close);

  nb::class_<comm::Mesh>(module, "Mesh")
      .def(nb::init<int, int, int>(), "dp"_a, "tp"_a, "etp"_a = 1)
      .def_prop_ro("size", &comm::Mesh::size)
      .def("tp_groups", &comm::Mesh::tp_groups)
      .def("dp_groups", &comm::Mesh::dp_groups)
      .def("etp_groups", &comm::Mesh::etp_groups)
      .def("ep_groups", &comm::Mesh::ep_groups);
}

}  // namespace

void bind_groups(nb::module_& module) {
  bind_store(module);
  bind_world(module);
  bind_group(module);
  bind_queue(module);
  bind_coordinator(module);
}

}  // namespace lockstep::python
