#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace lockstep {

/// The content of a PNG, JPEG or WebP file.
struct EncodedImage {
  std::string bytes;
};

/// Rows from the top, each pixel as red, green and blue.
struct RgbImage {
  /// Of any image. It is where Pillow starts to warn of a decompression bomb: 256 MiB of RGB.
  static constexpr int64_t kMaxPixels = 89'478'485;

  int width = 0;
  int height = 0;
  std::vector<uint8_t> pixels;
};

/// A path, an HTTP or HTTPS URL, a data URL or base64. EngineOptions says which paths and hosts
/// it may name.
struct ImageReference {
  std::string text;
};

/// See docs/reference/images.md.
using Image = std::variant<EncodedImage, RgbImage, ImageReference>;

}  // namespace lockstep
