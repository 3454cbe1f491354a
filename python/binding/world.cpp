// Joining a job: the store, the launcher's variables, the world and its mesh.

#include "base/error.h"
#include "binding/binding.h"
#include "lockstep/comm/mesh.h"
#include "lockstep/comm/store.h"

namespace lockstep::python {
namespace {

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

void bind_launch(nb::module_& module) {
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
      .def_rw("secret", &WorldOptions::secret);

  nb::class_<comm::Launch>(module, "Launch")
      .def_ro("local_rank", &comm::Launch::local_rank)
      .def_ro("local_size", &comm::Launch::local_size)
      .def_ro("tells_local_size", &comm::Launch::tells_local_size)
      .def_prop_ro("world", [](const comm::Launch& self) { return self.world; });
  module.def("read_launch_environment", comm::read_launch_environment);
}

void bind_membership(nb::module_& module) {
  nb::class_<World>(module, "World")
      .def(nb::new_(&Membership::join), "options"_a)
      .def_prop_ro("rank", [](const World& self) { return self->world().rank(); })
      .def_prop_ro("size", [](const World& self) { return self->world().size(); })
      .def("device_index", [](const World& self) { return self->world().device_index(); })
      .def(
          "describe", [](const World& self, int rank) { return self->world().describe(rank); },
          "rank"_a)
      .def(
          "fail", [](const World& self, const std::string& cause) { self->world().fail(cause); },
          "cause"_a)
      .def("close", [](const World& self) {
        if (!self.is_inherited()) without_gil([&] { self->close(); });
      });
}

void bind_mesh(nb::module_& module) {
  nb::class_<comm::Mesh>(module, "Mesh")
      .def(nb::init<int, int, int, int>(), "dp"_a, "tp"_a, "etp"_a = 1, "pp"_a = 1)
      .def_prop_ro("size", &comm::Mesh::size)
      .def("tp_groups", &comm::Mesh::tp_groups)
      .def("pp_groups", &comm::Mesh::pp_groups)
      .def("mc2_groups", &comm::Mesh::mc2_groups)
      .def("dp_groups", &comm::Mesh::dp_groups)
      .def("etp_groups", &comm::Mesh::etp_groups)
      .def("ep_groups", &comm::Mesh::ep_groups);
}

}  // namespace

void bind_world(nb::module_& module) {
  bind_store(module);
  bind_launch(module);
  bind_membership(module);
  bind_mesh(module);
}

}  // namespace lockstep::python
