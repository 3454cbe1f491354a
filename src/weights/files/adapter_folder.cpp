#include "weights/files/adapter_folder.h"

#include "base/error.h"
#include "base/json/json.h"
#include "weights/files/checkpoint.h"

namespace lockstep::weights {
namespace {

namespace fs = std::filesystem;

Checkpoint open_weights(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / kAdapterWeightsFile, ignored) &&
      fs::exists(folder / "adapter_model.bin", ignored)) {
    fail<ModelError>("{} has no {}; convert adapter_model.bin to safetensors, the only format read",
                     folder.string(), kAdapterWeightsFile);
  }
  return Checkpoint::of_file(folder / kAdapterWeightsFile);
}

}  // namespace

std::string read_adapter_config(const fs::path& folder) {
  const std::optional<Json> config = read_model_json(folder / kAdapterConfigFile);
  if (!config) fail<ModelError>("{} has no {}", folder.string(), kAdapterConfigFile);
  return config->dump();
}

AdapterFolder::AdapterFolder(const fs::path& folder) : config_json_(read_adapter_config(folder)) {
  const Checkpoint file = open_weights(folder);
  for (const auto& [name, stored] : file.tensors()) {
    auto& bytes = values_.emplace_back(stored.shape.numel() * size_of(stored.dtype));
    file.read(stored, 0, bytes);
    tensors_.push_back({name, TensorView::contiguous(bytes.data(), stored.dtype, stored.shape)});
  }
}

}  // namespace lockstep::weights
