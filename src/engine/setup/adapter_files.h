#pragma once

#include <filesystem>
#include <memory>

#include "engine/setup/served_model.h"
#include "weights/files/adapter_folder.h"
#include "worker/peers/control.h"

namespace lockstep::engine {

/// All of an adapter's folder as it was at one moment, checked against the model that it is for.
class AdapterFiles {
 public:
  /// The options have been resolved. Throws ModelError.
  AdapterFiles(const std::filesystem::path& folder, const ServedModel& model,
               const EngineOptions& options);

  AdapterTensors adapter() const { return tensors_->adapter(); }
  std::shared_ptr<const worker::AdapterOrigin> origin() const { return origin_; }

 private:
  void read_tokenizer(const weights::ModelFolder& folder, const ServedModel& model,
                      const EngineOptions& options);

  std::optional<weights::AdapterFolder> tensors_;
  std::shared_ptr<worker::AdapterOrigin> origin_ = std::make_shared<worker::AdapterOrigin>();
};

}  // namespace lockstep::engine
