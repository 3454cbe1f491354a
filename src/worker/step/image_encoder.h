#pragma once

#include <vector>

#include "image/processor.h"
#include "platform/region.h"
#include "sched/step_plan.h"
#include "worker/step/compiled_program.h"
#include "worker/step/model_share.h"

namespace lockstep::worker {

/// Takes tiles through the vision encoder, one to a launch, so no tile's bits depend on another.
class ImageEncoder {
 public:
  /// The ranks of a replica make theirs together, and encode the same tiles. It starts awake.
  ImageEncoder(const ModelShare& share, const CompileOptions& options, Platform& platform,
               const image::Normalization& normalization);

  /// Leaves the tile's tokens at `destination`.
  void encode(const sched::ImageTileInput& tile, Location destination);
  void sleep();
  void wake();

 private:
  std::vector<float> cut_into_patches(std::span<const uint8_t> pixels) const;
  void launch(CompiledProgram& program, int rows, int32_t adapter) const;

  Platform& platform_;
  models::VisionSpec vision_;
  image::Normalization normalization_;
  size_t tile_bytes_;
  std::vector<TokenId> places_;  // Of each row's patch, counted line by line.
  std::vector<int32_t> rows_;
  Region memory_;
  ModelShare::EncoderMemory parts_;
  CompiledProgram patches_;
  CompiledProgram tokens_;
};

}  // namespace lockstep::worker
