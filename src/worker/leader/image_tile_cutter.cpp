#include "worker/leader/image_tile_cutter.h"

#include "image/codecs/decode.h"

namespace lockstep::worker {

std::vector<uint8_t> ImageTileCutter::cut(const image::Processor& processor,
                                          std::span<const image::PlacedImage> images, size_t tile) {
  auto image = images.begin();
  for (; tile >= image->tile_positions.size(); ++image) tile -= image->tile_positions.size();
  if (hash_ != image->hash) {
    tiles_ = processor.tiles(image::pixels_of(image->source));
    hash_ = image->hash;
  }
  std::vector<uint8_t> pixels = tiles_.at(tile).pixels;
  if (tile + 1 == tiles_.size()) *this = {};
  return pixels;
}

}  // namespace lockstep::worker
