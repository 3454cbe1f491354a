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
/// Those that change the engine's state or wait for its turn.
void add_control_routes(RouteTable& routes, Services& services, GenerationQueue& queue);

/// "ok", "asleep", "paused" or "missing_weights". Throws EngineError if it has failed.
const char* state_of(const Engine& engine);

}  // namespace lockstep::server
