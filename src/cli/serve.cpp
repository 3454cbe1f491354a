#include "cli/serve.h"

#include "base/env.h"
#include "base/error.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/signals.h"
#include "server/server.h"

namespace lockstep::cli {
namespace {

int serve(server::ServerOptions options, const EngineOptions& engine_options) {
  std::string& key = options.access.api_key;
  if (key.empty()) key = env("LOCKSTEP_API_KEY").value_or("");
  if (options.model_name.empty()) options.model_name = engine_options.model;
  if (engine_options.lora_modules.contains(options.model_name)) {
    fail<InvalidArgument>("--lora-modules: {} is the name of the base model", options.model_name);
  }

  options.engine = engine_options;
  Fd socket = server::listen(options);
  Engine engine(engine_options);
  defer_termination(options.longest_drain());
  server::serve(engine, std::move(socket), options,
                {.should_drain = [] { return interrupt_status() != 0; }, .fail_after = fail_after});
  return kExitDone;
}

void add_server_flags(Command command, server::ServerOptions& o) {
  command.add("--host", o.host, "The address to listen on");
  command.add("--port", o.port, "0 takes a free one, and logs it");
  command.add("--api-key", o.access.api_key, "What clients must send (LOCKSTEP_API_KEY)")
      .shown_as("KEY");
  command.add("--served-model-name", o.model_name, "What clients call the model (--model)")
      .shown_as("NAME");
  command.add("--enable-control", o.access.enable_control, "Allow weight updates, sleep and pause");
  command.add("--max-body-bytes", o.limits.max_body_bytes, "Of any request but a weight upload");
  command.add("--client-memory-bytes", o.limits.client_memory_bytes,
              "For all clients' bodies, outputs and replies");
  command.add("--max-logprobs", o.limits.max_logprobs, "Top tokens per position; -1 is no limit");
  command.add("--max-queued-requests", o.limits.max_queued_requests, "Samples under way at once");
  command.add("--client-timeout", o.client_timeout, "Seconds that a client may be silent");
  command.add("--drain-timeout", o.drain_timeout, "Seconds from SIGTERM to aborting requests");
}

}  // namespace

void add_serve(Command program) {
  Command command = program.add_command("serve", "Serve OpenAI's and SGLang's routes over HTTP");
  const auto options = std::make_shared<server::ServerOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  add_server_flags(command, *options);
  add_engine_flags(command, *engine, fields::FlagOf::kGenerateAndServe);
  add_engine_flags(command, *engine);

  command.set_action([command, options, engine] {
    // As with --api-key "$UNSET": serving without a key is not what was meant.
    if (command.was_given("--api-key") && options->access.api_key.empty())
      fail<InvalidArgument>("--api-key is empty");
    if (command.was_given("--logprobs-mode")) options->sglang_logprobs_mode = engine->logprobs_mode;
    // A launcher passes SIGTERM on to all, and the first process needs the others to drain.
    if (follows(*engine)) defer_termination(options->longest_drain());
    return lead_or_follow(*engine, [&] { return serve(*options, *engine); });
  });
}

}  // namespace lockstep::cli
