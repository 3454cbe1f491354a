#pragma once

#include "server/generation/generation_queue.h"
#include "server/routes/route_table.h"

/// docs/reference/server.md describes each route.
namespace lockstep::server {

/// Completions, chat completions and /generate, and the tokenizer's routes.
void add_generation_routes(RouteTable& routes, Services& services, GenerationQueue& queue);
/// Those that only describe the server.
void add_info_routes(RouteTable& routes, Services& services);
/// Those by which vLLM's and SGLang's clients learn what kind of server they have.
void add_discovery_routes(RouteTable& routes, const Services& services);
/// Those that describe it as SGLang's clients expect.
void add_sglang_info_routes(RouteTable& routes, const Services& services);
/// Those that change the engine's state or wait for its turn.
void add_control_routes(RouteTable& routes, Services& services, GenerationQueue& queue);
/// The control routes for weights that a trainer broadcasts.
void add_broadcast_routes(RouteTable& routes, Services& services);

/// A control call's reply. For the control thread.
Json describe_success(const Services& services);
/// A poll that gives a call up with its client, who would otherwise not know its outcome.
std::function<void()> give_up_with(const Exchange& exchange);
/// The name that a trainer gives to a weight version, if it gives one.
std::optional<std::string> read_version_name(Fields& fields, std::string_view key);

/// "ok", "asleep", "paused" or "missing_weights". Throws EngineError if it has failed.
const char* state_of(const Engine& engine);

}  // namespace lockstep::server
