#include "base/env.h"
#include "base/error.h"
#include "cli/common/commands.h"
#include "cli/common/signals.h"

namespace lockstep::cli {

int serve(server::ServerOptions options, const EngineOptions& engine_options) {
  std::string& key = options.access.api_key;
  if (key.empty()) key = env("LOCKSTEP_API_KEY").value_or("");
  if (options.model_name.empty()) options.model_name = engine_options.model;
  if (engine_options.lora_modules.contains(options.model_name)) {
    fail<InvalidArgument>("--lora-modules: {} is the name of the base model", options.model_name);
  }

  Fd socket = server::listen(options);
  Engine engine(engine_options);
  defer_termination(options.longest_drain());
  server::serve(engine, std::move(socket), options,
                {.should_drain = [] { return interrupt_status() != 0; }, .fail_after = fail_after});
  return kExitDone;
}

}  // namespace lockstep::cli
