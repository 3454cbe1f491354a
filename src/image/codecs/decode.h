#pragma once

#include <string_view>

#include "lockstep/image.h"

namespace lockstep::image {

/// Whether some bytes start as an image file does, even one that decode() refuses.
bool has_image_signature(std::string_view bytes);

/// A PNG, JPEG or WebP file, turned upright and laid over white. Throws InvalidArgument for any
/// other, for a broken one, and, before decoding, for one that check_size() refuses.
RgbImage decode(std::string_view bytes);

/// The most memory that decode() takes, going by the header. It refuses a header as that does.
int64_t decoding_bytes(std::string_view bytes);

/// Of an image that is no reference. Throws InvalidArgument.
RgbImage pixels_of(const Image& image);

}  // namespace lockstep::image
