#pragma once

#include "server/generation_queue.h"
#include "server/router.h"

/// docs/server.md describes each route.
namespace lockstep::server {

/// Completions, chat completions and /generate, and the tokenizer's routes.
void add_generation_routes(Router& router, Services& services, GenerationQueue& queue);
/// Those that only describe the server.
void add_info_routes(Router& router, Services& services);
/// Those that change the engine's state or wait for its turn.
void add_control_routes(Router& router, Services& services, GenerationQueue& queue);

/// "ok", "asleep", "paused" or "missing_weights". Throws EngineError if it has failed.
const char* state_of(const Engine& engine);

}  // namespace lockstep::server
