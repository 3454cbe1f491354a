#pragma once

#include <cstdint>
#include <span>

#include "lockstep/image.h"

namespace lockstep::image {

constexpr int kChannels = 3;
/// JPEG's limit. The tables for resizing grow with a side.
constexpr int64_t kMaxSide = 65'535;

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

inline Size size_of(const RgbImage& image) { return {image.width, image.height}; }

/// Throws InvalidArgument for an image that is empty or past kMaxSide or RgbImage::kMaxPixels.
void check_size(int64_t width, int64_t height);

/// A black image.
RgbImage make_image(Size size);

/// a * b / 255, rounded.
constexpr int scale_byte(int a, int b) { return (a * b + 127) / 255; }

/// Turns RGBA into the RGB that it shows on white.
void lay_over_white(std::span<const uint8_t> rgba, std::span<uint8_t> rgb);

}  // namespace lockstep::image
