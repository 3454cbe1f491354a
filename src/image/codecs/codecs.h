#pragma once

#include <string_view>

#include "image/codecs/orientation.h"
#include "image/codecs/pixels.h"

/// Each decoder calls check_size() before it allocates any pixels, and throws InvalidArgument.
namespace lockstep::image {

/// An image as its file stores it.
struct StoredImage {
  RgbImage image;
  Orientation orientation;
};

StoredImage decode_jpeg(std::string_view bytes);
StoredImage decode_png(std::string_view bytes);
StoredImage decode_webp(std::string_view bytes);

/// These read only the header.
Size measure_jpeg(std::string_view bytes);
Size measure_png(std::string_view bytes);
Size measure_webp(std::string_view bytes);

}  // namespace lockstep::image
