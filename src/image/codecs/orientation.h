#pragma once

#include <string_view>

#include "lockstep/image.h"

namespace lockstep::image {

/// What to do to the stored pixels to see them upright: the flips first.
struct Orientation {
  bool flip_x = false;
  bool flip_y = false;
  bool transpose = false;

  bool operator==(const Orientation&) const = default;
};

/// What a JPEG's EXIF segment starts with, and some other files' too.
constexpr std::string_view kExifPrefix("Exif\0\0", 6);

/// Damaged EXIF data leaves the image as it is, as in any viewer.
Orientation exif_orientation(std::string_view exif);

RgbImage turn_upright(RgbImage image, Orientation orientation);

}  // namespace lockstep::image
