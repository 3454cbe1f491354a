#pragma once

#include "image/codecs/pixels.h"

namespace lockstep::image {

/// With Pillow's numbers, which a processor's config holds.
enum class Filter : uint8_t { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

/// The pixels of Pillow's Image.resize().
RgbImage resize(RgbImage image, Size size, Filter filter);

}  // namespace lockstep::image
