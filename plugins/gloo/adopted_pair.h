#pragma once

#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>

#include "connection.h"

namespace lockstep::gloo_plugin {

/// Gives the context a pair for `peer` on a socket that is connected already. Left to itself, a
/// pair takes whoever calls first for its peer, and ends the process if that one sends nonsense.
void adopt_pair(gloo::transport::tcp::Context& context, gloo::transport::tcp::Device& device,
                int peer, Descriptor socket);

}  // namespace lockstep::gloo_plugin
