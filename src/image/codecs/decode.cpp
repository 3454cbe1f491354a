#include "image/codecs/decode.h"

#include <algorithm>

#include "base/error.h"
#include "image/codecs/codecs.h"

namespace lockstep::image {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::string_view name;
  size_t offset;
  std::string_view signature;
  StoredImage (*decode)(std::string_view) = nullptr;  // Without one, it is refused by its name.
  Size (*measure)(std::string_view) = nullptr;
};

constexpr Format kFormats[] = {
    {"PNG", 0, "\x89PNG", decode_png, measure_png},
    {"JPEG", 0, "\xFF\xD8\xFF", decode_jpeg, measure_jpeg},
    {"WebP", 8, "WEBP", decode_webp, measure_webp},
    {"GIF", 0, "GIF8"},
    {"BMP", 6, "\0\0\0\0\x36"sv},
    {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},
    {"AVIF", 4, "ftypavi"},
    {"HEIC", 4, "ftyphei"},
    {"PDF", 0, "%PDF"},
    {"SVG", 0, "<svg"},
};

const Format* format_of(std::string_view bytes) {
  const auto* found = std::ranges::find_if(kFormats, [&](const Format& format) {
    return bytes.size() > format.offset &&
           bytes.substr(format.offset).starts_with(format.signature);
  });
  return found == std::end(kFormats) ? nullptr : found;
}

const Format& supported_format_of(std::string_view bytes) {
  if (bytes.empty()) fail<InvalidArgument>("it is an empty file");
  const Format* format = format_of(bytes);
  if (format == nullptr) fail<InvalidArgument>("it is not a PNG, JPEG or WebP file");
  if (format->decode == nullptr) {
    fail<InvalidArgument>("{} files are not supported; save it as PNG, JPEG or WebP", format->name);
  }
  return *format;
}

}  // namespace

bool has_image_signature(std::string_view bytes) { return format_of(bytes) != nullptr; }

RgbImage decode(std::string_view bytes) {
  StoredImage stored = supported_format_of(bytes).decode(bytes);
  return turn_upright(std::move(stored.image), stored.orientation);
}

int64_t decoding_bytes(std::string_view bytes) {
  // Beside the result, a WebP has two RGBA canvases, and a progressive JPEG its coefficients.
  constexpr int64_t kBytesPerPixel = kChannels + 8;
  const auto [width, height] = supported_format_of(bytes).measure(bytes);
  return kBytesPerPixel * width * height;
}

RgbImage pixels_of(const Image& image) {
  if (const auto* file = std::get_if<EncodedImage>(&image)) return decode(file->bytes);
  const auto& rgb = std::get<RgbImage>(image);
  check_size(rgb.width, rgb.height);
  if (std::ssize(rgb.pixels) != int64_t{rgb.width} * rgb.height * kChannels) {
    fail<InvalidArgument>("{} bytes are not {} x {} RGB pixels", rgb.pixels.size(), rgb.width,
                          rgb.height);
  }
  return rgb;
}

}  // namespace lockstep::image
