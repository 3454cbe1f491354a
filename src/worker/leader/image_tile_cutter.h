#pragma once

#include <optional>
#include <span>
#include <vector>

#include "image/prompt.h"

namespace lockstep::worker {

/// Makes the pixels of tiles when a step needs them. The tiles of an image may be a hundred times
/// its file, so requests wait with their files, and only the image at hand is kept cut.
class ImageTileCutter {
 public:
  /// `tile` counts through all the images.
  std::vector<uint8_t> cut(const image::Processor& processor,
                           std::span<const image::PlacedImage> images, size_t tile);

 private:
  std::optional<Hash128> hash_;
  std::vector<RgbImage> tiles_;
};

}  // namespace lockstep::worker
