// Making groups, message queues and coordinators. A group's calls are in collectives.cpp.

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
using QueueMember = Member<MessageQueue>;
using CoordinatorMember = Member<Coordinator>;
using Ranks = std::vector<int>;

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
    // Groups of the same ranks share a backend, which may outlive the group that made it. The
    // platform behind a backend is therefore never destroyed.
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

void bind_group(nb::module_& module) {
  nb::class_<GroupChoice>(module, "GroupOptions")
      .def(nb::init<std::string, BackendOptions, std::string, std::optional<int>>(),
           "backend"_a = "auto", "backend_options"_a = BackendOptions(), "platform"_a = "cpu",
           "device"_a = nb::none());

  nb::class_<GroupMember> group(module, "Group");
  group.def(nb::new_(&make_group), "world"_a, "ranks"_a, "name"_a, "options"_a)
      .def_static("stateless", make_stateless_group, "world"_a, "options"_a)
      .def_prop_ro("rank", getter(&Group::rank))
      .def_prop_ro("size", getter(&Group::size))
      .def_prop_ro("backend", getter(&Group::backend_name))
      .def("recent_calls", [](const GroupMember& self) { return self.call(&Group::recent_calls); })
      .def("close", &GroupMember::close);
  bind_collectives(module, group);
}

void bind_queue(nb::module_& module) {
  nb::class_<QueueMember>(module, "MessageQueue")
      .def(nb::new_([](const World& world, int writer, const Ranks& readers,
                       const std::string& name, int slots) {
             return make_member<MessageQueue>(world, writer, readers, name,
                                              comm::QueueOptions{.slots = slots});
           }),
           "world"_a, "writer"_a, "readers"_a, "name"_a, "slots"_a)
      .def(
          "write",
          [](const QueueMember& self, const nb::bytes& message) {
            self.call(&MessageQueue::write, view_of(message));
          },
          "message"_a)
      .def("read",
           [](const QueueMember& self) -> std::optional<nb::bytes> {
             const std::optional<std::string> message = self.call(&MessageQueue::read);
             return message ? std::optional(bytes_of(*message)) : std::nullopt;
           })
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
}

}  // namespace

void bind_groups(nb::module_& module) {
  bind_group(module);
  bind_queue(module);
  bind_coordinator(module);
}

}  // namespace lockstep::python
