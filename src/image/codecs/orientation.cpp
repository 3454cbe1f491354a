#include "image/codecs/orientation.h"

#include <cstring>

#include "image/codecs/pixels.h"

namespace lockstep::image {
namespace {

/// EXIF data is a TIFF file: a byte order, and at offset 4 the place of a list of entries.
class Tiff {
 public:
  explicit Tiff(std::string_view bytes) : bytes_(bytes), big_endian_(bytes.starts_with("MM")) {}

  /// The value of an integer entry of the first list, or 0.
  uint64_t find(uint64_t tag) const {
    constexpr int kEntryBytes = 12;
    constexpr uint64_t kLongType = 4;
    if (!big_endian_ && !bytes_.starts_with("II")) return 0;
    const uint64_t list = number(4, 4);
    for (uint64_t i = 0; i < number(list, 2); ++i) {
      const uint64_t entry = list + 2 + i * kEntryBytes;
      if (number(entry, 2) != tag) continue;
      return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    }
    return 0;
  }

 private:
  /// 0 past the end.
  uint64_t number(uint64_t offset, int size) const {
    if (offset + size > bytes_.size()) return 0;
    uint64_t value = 0;
    for (int i = 0; i < size; ++i) {
      value = value << 8 | static_cast<uint8_t>(bytes_[offset + (big_endian_ ? i : size - 1 - i)]);
    }
    return value;
  }

  std::string_view bytes_;
  bool big_endian_;
};

}  // namespace

Orientation exif_orientation(std::string_view exif) {
  constexpr uint64_t kOrientationTag = 0x112;
  while (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  switch (Tiff(exif).find(kOrientationTag)) {
    case 2: return {.flip_x = true};
    case 3: return {.flip_x = true, .flip_y = true};
    case 4: return {.flip_y = true};
    case 5: return {.transpose = true};
    case 6: return {.flip_y = true, .transpose = true};
    case 7: return {.flip_x = true, .flip_y = true, .transpose = true};
    case 8: return {.flip_x = true, .transpose = true};
    default: return {};
  }
}

RgbImage turn_upright(RgbImage image, Orientation orientation) {
  if (orientation == Orientation{}) return image;
  RgbImage upright =
      make_image(orientation.transpose ? Size{image.height, image.width} : size_of(image));
  uint8_t* out = upright.pixels.data();
  for (int row = 0; row < upright.height; ++row) {
    for (int column = 0; column < upright.width; ++column, out += kChannels) {
      int64_t x = orientation.transpose ? row : column;
      int64_t y = orientation.transpose ? column : row;
      if (orientation.flip_x) x = image.width - 1 - x;
      if (orientation.flip_y) y = image.height - 1 - y;
      std::memcpy(out, &image.pixels[(y * image.width + x) * kChannels], kChannels);
    }
  }
  return upright;
}

}  // namespace lockstep::image
