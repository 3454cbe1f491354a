#include "comm/process_group.h"
#include "versions.h"

namespace lockstep::aten {

ProcessGroup connect_gloo(const BackendRequest& request) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options =
      Gloo::Options::create(std::chrono::ceil<std::chrono::milliseconds>(request.timeout));
  // Its default is the address of the host's name, also for a job on loopback.
  options->devices = {Gloo::createDeviceForHostname(request.address)};
  options->threads = 1;  // Calls come one at a time.
  return {c10::make_intrusive<Gloo>(adapt_store(request), request.rank, request.size, options)};
}

}  // namespace lockstep::aten
