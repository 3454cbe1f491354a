#include <png.h>

#include <cstring>
#include <new>

#include "base/error.h"
#include "image/codecs/codecs.h"
#include "image/codecs/error_trap.h"

namespace lockstep::image {
namespace {

class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : rest_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, &trap_, on_error, on_warning)),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Size measure() {
    if (info_ == nullptr) throw std::bad_alloc();
    call([&] { read_header(); });
    const int64_t width = png_get_image_width(png_, info_);
    const int64_t height = png_get_image_height(png_, info_);
    check_size(width, height);
    return {static_cast<int>(width), static_cast<int>(height)};
  }

  StoredImage read() {
    const auto [width, height] = measure();
    call([&] { ask_for_8_bit_rgb(); });

    RgbImage image = make_image({width, height});
    if (png_get_channels(png_, info_) == kChannels) {
      read_rows(image.pixels, height);
    } else {
      std::vector<uint8_t> rgba(int64_t{width} * height * 4);
      read_rows(rgba, height);
      lay_over_white(rgba, image.pixels);
    }
    // EXIF may follow the pixels. Damage back there has cost none of them, so it is no error.
    trap_.run([&] { png_read_end(png_, info_); });
    return {std::move(image), orientation()};
  }

 private:
  static void on_error(png_structp png, const char* cause) {
    static_cast<ErrorTrap*>(png_get_error_ptr(png))->spring(cause);
  }

  static void on_warning(png_structp /*png*/, const char* /*cause*/) {}

  static void on_read(png_structp png, png_bytep out, size_t size) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
    if (rest.size() < size) png_error(png, "the file is truncated");
    std::memcpy(out, rest.data(), size);
    rest.remove_prefix(size);
  }

  template <typename Calls>
  void call(const Calls& calls) {
    if (!trap_.run(calls)) fail<InvalidArgument>("it is a broken PNG: {}", trap_.cause());
  }

  void read_header() {
    png_set_read_fn(png_, &rest_, on_read);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // check_size() says it better.
    // Of the optional chunks only tRNS and eXIf matter, and text could inflate to gigabytes.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png_, info_);
  }

  void ask_for_8_bit_rgb() {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
  }

  void read_rows(std::span<uint8_t> pixels, int64_t height) {
    const size_t stride = pixels.size() / height;
    check_invariant(stride == png_get_rowbytes(png_, info_), "libpng gives RGB or RGBA");
    std::vector<png_bytep> rows(height);
    for (int64_t row = 0; row < height; ++row) rows[row] = &pixels[row * stride];
    call([&] { png_read_image(png_, rows.data()); });
  }

  Orientation orientation() const {
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) == 0) return {};
    return exif_orientation({reinterpret_cast<const char*>(exif), size});
  }

  std::string_view rest_;
  ErrorTrap trap_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

StoredImage decode_png(std::string_view bytes) { return PngReader(bytes).read(); }
Size measure_png(std::string_view bytes) { return PngReader(bytes).measure(); }

}  // namespace lockstep::image
