#pragma once

#include <memory>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/image.h"
#include "lockstep/options.h"

namespace lockstep {

/// Gives a trainer the very pixels that an engine with the same options feeds its vision encoder.
/// It loads no weights, and any thread may use it.
class LOCKSTEP_API ImageProcessor {
 public:
  /// Throws InvalidArgument or ModelError.
  explicit ImageProcessor(const EngineOptions& options);

  int tile_size() const;
  /// [tiles, 3, tile_size, tile_size], as transformers lays them out. Throws InvalidArgument.
  std::vector<float> pixel_values(Image image) const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

}  // namespace lockstep
