// The routes of `lockstep serve` for an engine that a Python program holds, as verl's replicas do.

#include "base/os/socket.h"
#include "binding/engine.h"
#include "server/server.h"

namespace lockstep::python {
namespace {

/// It has no control routes, since the engine's holder makes those calls.
class HttpServer {
 public:
  HttpServer(std::string host, std::string model_name, std::string api_key,
             std::vector<std::string> trusted_clients) {
    options_.host = std::move(host);
    options_.port = 0;
    options_.model_name = std::move(model_name);
    options_.access.api_key = std::move(api_key);
    options_.access.trusted_clients = std::move(trusted_clients);
    port_ = server::listen(options_);
    address_ = net::to_string(net::local_address(port_.socket));
  }

  const std::string& address() const { return address_; }

  /// Throws EngineError once the engine has ended, and returns in no other case.
  void serve(const OwnedEngine& engine) {
    const server::Supervisor supervisor{.should_drain = [] { return false; },
                                        .fail_after = [](double, const std::string&) {}};
    without_gil([&] { server::serve(*engine, std::move(port_), options_, supervisor); });
  }

 private:
  server::ServerOptions options_;
  server::Port port_;
  std::string address_;
};

}  // namespace

void bind_http_server(nb::module_& module) {
  nb::class_<HttpServer>(module, "HttpServer")
      .def(nb::init<std::string, std::string, std::string, std::vector<std::string>>(), "host"_a,
           "model_name"_a, "api_key"_a, "trusted_clients"_a)
      .def_prop_ro("address", &HttpServer::address)
      .def("serve", &HttpServer::serve, "engine"_a);
}

}  // namespace lockstep::python
