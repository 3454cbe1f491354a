#include "worker/step/image_encoder.h"

#include <numeric>

namespace lockstep::worker {
namespace {

// The patches that merge into one token follow one another, which makes the merging (the "pixel
// shuffle") a mere reshape. Attention doesn't care about the order of its rows.
std::vector<TokenId> order_patches(const models::VisionSpec& vision) {
  const int merge = vision.merge;
  const int tokens_per_line = vision.side() / merge;
  std::vector<TokenId> places;
  for (int token = 0; token < vision.tokens(); ++token) {
    for (int inner = 0; inner < merge * merge; ++inner) {
      const int y = token / tokens_per_line * merge + inner / merge;
      const int x = token % tokens_per_line * merge + inner % merge;
      places.push_back(y * vision.side() + x);
    }
  }
  return places;
}

}  // namespace

ImageEncoder::ImageEncoder(const ModelShare& share, const CompileOptions& options,
                           Platform& platform, const image::Normalization& normalization)
    : platform_(platform),
      vision_(share.vision()),
      normalization_(normalization),
      tile_bytes_(share.tile_bytes()),
      places_(order_patches(vision_)),
      rows_(places_.size()),
      memory_(platform, MemoryTag::kScratch, share.encoder_memory().bytes),
      parts_(share.encoder_memory(memory_.start())),
      patches_(platform, share.record_patches(parts_), options),
      tokens_(platform, share.record_tile_tokens(parts_), options) {
  std::iota(rows_.begin(), rows_.end(), 0);
  wake();
}

void ImageEncoder::sleep() {
  patches_.sleep();
  tokens_.sleep();
  memory_.decommit();
}

void ImageEncoder::wake() {
  memory_.grow_to_capacity();
  patches_.wake();
  tokens_.wake();
}

void ImageEncoder::encode(const sched::ImageTileInput& tile, Location destination) {
  const std::vector<float> patches = cut_into_patches(tile.pixels);
  platform_.upload(parts_.pixels, std::as_bytes(std::span(patches)));
  launch(patches_, vision_.patches(), tile.adapter);
  launch(tokens_, vision_.tokens(), tile.adapter);
  platform_.copy(destination, parts_.tokens, tile_bytes_);
}

std::vector<float> ImageEncoder::cut_into_patches(std::span<const uint8_t> pixels) const {
  constexpr int kChannels = models::VisionSpec::kChannels;
  const int size = vision_.patch_size;
  const size_t line = size_t{kChannels} * vision_.tile_size;
  std::vector<float> patches;
  patches.reserve(places_.size() * vision_.patch_width());
  for (const TokenId place : places_) {
    const size_t corner =
        (place / vision_.side() * line + place % vision_.side() * kChannels) * size;
    for (int channel = 0; channel < kChannels; ++channel) {
      for (int pixel = 0; pixel < size * size; ++pixel) {
        const size_t offset = pixel / size * line + pixel % size * kChannels + channel;
        patches.push_back(normalization_[channel][pixels[corner + offset]]);
      }
    }
  }
  return patches;
}

void ImageEncoder::launch(CompiledProgram& program, int rows, int32_t adapter) const {
  const Chunk chunk{.rows = rows, .adapter = adapter};
  program.launch({.tokens = std::span(places_).first(rows),
                  .chunks = {&chunk, 1},
                  .source_rows = std::span(rows_).first(rows)});
}

}  // namespace lockstep::worker
