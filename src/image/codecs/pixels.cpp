#include "image/codecs/pixels.h"

#include "base/error.h"

namespace lockstep::image {

void check_size(int64_t width, int64_t height) {
  if (width < 1 || height < 1) fail<InvalidArgument>("it is empty: {} x {} pixels", width, height);
  if (width > kMaxSide || height > kMaxSide || width * height > RgbImage::kMaxPixels) {
    fail<InvalidArgument>("it has {} x {} pixels; the limit is {} pixels, and {} on a side", width,
                          height, RgbImage::kMaxPixels, kMaxSide);
  }
}

RgbImage make_image(Size size) {
  const size_t bytes = int64_t{size.width} * size.height * kChannels;
  return {size.width, size.height, std::vector<uint8_t>(bytes)};
}

void lay_over_white(std::span<const uint8_t> rgba, std::span<uint8_t> rgb) {
  for (size_t pixel = 0; pixel < rgba.size() / 4; ++pixel) {
    const int alpha = rgba[pixel * 4 + 3];
    for (int channel = 0; channel < kChannels; ++channel) {
      const int ink = 255 - rgba[pixel * 4 + channel];
      rgb[pixel * kChannels + channel] = 255 - scale_byte(ink, alpha);
    }
  }
}

}  // namespace lockstep::image
