// fetch_model NAME config|tokenizer|all|adapter [REVISION]: prints the model's folder, and retries
// without a delay of its own.

#include <iostream>
#include <string_view>

#include "lockstep/error.h"
#include "weights/hub/hub.h"

int main(int argc, char** argv) {
  using namespace lockstep::weights;
  if (argc != 3 && argc != 4) return 64;
  const std::string_view wanted = argv[2];
  ModelFiles files = ModelFiles::kAll;
  if (wanted == "config") files = ModelFiles::kConfig;
  if (wanted == "tokenizer") files = ModelFiles::kConfigAndTokenizer;
  if (wanted == "adapter") files = ModelFiles::kAdapter;
  HubSettings settings = HubSettings::from_environment();
  settings.first_retry_delay = {};
  try {
    std::cout << fetch_model(argv[1], files, {argc == 4 ? argv[3] : "main"}, settings).string();
  } catch (const lockstep::ModelError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
