#include "cli/serve.h"

#include "base/env.h"
#include "base/error.h"
#include "cli/common/engine_command.h"
#include "cli/common/exit_status.h"
#include "cli/common/signals.h"
#include "cli/common/vllm_flags.h"
#include "server/server.h"

namespace lockstep::cli {
namespace {

int serve(server::ServerOptions options, const EngineOptions& engine_options) {
  std::string& key = options.access.api_key;
  if (key.empty()) key = env("LOCKSTEP_API_KEY").value_or("");
  if (options.model_name.empty()) options.model_name = engine_options.model;
  options.limits.max_logprobs = engine_options.max_logprobs.value_or(options.limits.max_logprobs);
  if (engine_options.lora_modules.contains(options.model_name)) {
    fail<InvalidArgument>("--lora-modules: {} is the name of the base model", options.model_name);
  }

  options.engine = engine_options;
  server::Port port = server::listen(options);
  Engine engine(engine_options);
  defer_termination(options.longest_drain());
  server::serve(engine, std::move(port), options,
                {.should_drain = [] { return interrupt_status() != 0; }, .fail_after = fail_after});
  return kExitDone;
}

void add_server_flags(Command command, server::ServerOptions& o) {
  command.add("--host", o.host, "The address to listen on");
  command.add("--port", o.port, "0 takes a free one, and logs it");
  command.add("--api-key", o.access.api_key, "What clients must send (LOCKSTEP_API_KEY)")
      .shown_as("KEY");
  command
      .add("--trusted-clients", o.access.trusted_clients, "Addresses that need no key; repeatable")
      .shown_as("ADDRESS[/BITS]");
  command.add("--served-model-name", o.model_name, "What clients call the model (--model)")
      .shown_as("NAME");
  command.add("--enable-control", o.access.enable_control, "Allow weight updates, sleep and pause");
  command.add("--max-body-bytes", o.limits.max_body_bytes, "Of any request but a weight upload");
  command.add("--client-memory-bytes", o.limits.client_memory_bytes,
              "For all clients' bodies, outputs and replies");
  command.add("--max-queued-requests", o.limits.max_queued_requests, "Samples under way at once");
  command.add("--client-timeout", o.client_timeout, "Seconds that a client may be silent");
  command.add("--trainer-timeout", o.trainer_timeout,
              "Seconds to wait for a trainer's broadcast, or for a pause to end");
  command.add("--drain-timeout", o.drain_timeout, "Seconds from SIGTERM to aborting requests");
}

void add_tls_flags(Command command, server::TlsOptions& o) {
  command.add("--ssl-certfile", o.certfile, "Speak TLS with this certificate and its chain")
      .shown_as("FILE");
  command.add("--ssl-keyfile", o.keyfile, "Its private key (in --ssl-certfile)").shown_as("FILE");
  command.add("--ssl-cert-reqs", o.cert_reqs,
              "Clients' certificates: 0 none, 1 optional, 2 needed");
  command.add("--ssl-ca-certs", o.ca_certs, "The authorities that sign those").shown_as("FILE");
}

// Those of `vllm serve` that are no options of its engine.
void add_vllm_server_flags(Command command, server::ServerOptions& o) {
  command
      .add_hidden("--uvicorn-log-level",
                  [&o](const std::string& level) {
                    o.logs_requests &= level == "info" || level == "debug" || level == "trace";
                  })
      .takes_only({"critical", "error", "warning", "info", "debug", "trace"});
  command.add_hidden_switch("--disable-uvicorn-access-log",
                            [&o](bool is_on) { o.logs_requests &= !is_on; });
  // This server always has those routes, never has those pages, and needs no second process.
  command.add_hidden_switch("--enable-scale-out", [](bool /*is_on*/) {});
  command.add_hidden_switch("--disable-fastapi-docs", [](bool /*is_on*/) {});
  command.add_hidden("--api-server-count",
                     [](const std::string& text) { parse_number<int>(text); });
}

// As with --api-key "$UNSET": serving without a key, or without TLS, is not what was meant.
void refuse_empty_flags(Command command, const server::ServerOptions& o) {
  for (const auto& [flag, value] : {std::pair{"--api-key", o.access.api_key},
                                    {"--ssl-certfile", o.tls.certfile},
                                    {"--ssl-keyfile", o.tls.keyfile},
                                    {"--ssl-ca-certs", o.tls.ca_certs}}) {
    if (command.was_given(flag) && value.empty()) fail<InvalidArgument>("{} is empty", flag);
  }
}

}  // namespace

void add_serve(Command program) {
  Command command = program.add_command("serve", "Serve OpenAI's and SGLang's routes over HTTP");
  const auto options = std::make_shared<server::ServerOptions>();
  const auto engine = std::make_shared<EngineOptions>();
  add_server_flags(command, *options);
  add_tls_flags(command.under("TLS"), options->tls);
  add_engine_flags(command, *engine, fields::FlagOf::kGenerateAndServe);
  add_engine_flags(command, *engine);
  command.under("Positionals")
      .add("MODEL", engine->model, "The same as --model")
      .shown_as("")
      .excludes("--model");
  add_vllm_flags(command, *engine);
  add_vllm_server_flags(command, *options);

  command.set_action([command, options, engine] {
    refuse_empty_flags(command, *options);
    if (command.was_given("--logprobs-mode")) options->sglang_logprobs_mode = engine->logprobs_mode;
    // A launcher passes SIGTERM on to all, and the first process needs the others to drain.
    if (follows(*engine)) defer_termination(options->longest_drain());
    return lead_or_follow(*engine, [&] { return serve(*options, *engine); });
  });
}

}  // namespace lockstep::cli
