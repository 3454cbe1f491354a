#include <cstdio>  // libjpeg's header needs it first.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "base/error.h"
#include "image/codecs/codecs.h"
#include "image/codecs/error_trap.h"

namespace lockstep::image {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;
// A progressive file has about ten. Each is a pass over the image, and may take just a few bytes.
constexpr int kMaxScans = 100;

/// libjpeg calls these warnings, and makes up the missing pixels.
bool loses_pixels(int code) {
  return code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
         code == JWRN_MUST_RESYNC;
}

/// Adobe's programs store each ink inverted, and all others follow them.
void cmyk_to_rgb(std::span<const uint8_t> cmyk, uint8_t* rgb) {
  for (size_t pixel = 0; pixel < cmyk.size(); pixel += 4) {
    for (int channel = 0; channel < kChannels; ++channel) {
      *rgb++ = scale_byte(cmyk[pixel + channel], cmyk[pixel + 3]);
    }
  }
}

class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  Size measure(std::string_view bytes) {
    call([&] { read_header(bytes); });
    check_size(jpeg_.image_width, jpeg_.image_height);
    return {static_cast<int>(jpeg_.image_width), static_cast<int>(jpeg_.image_height)};
  }

  StoredImage read(std::string_view bytes) {
    measure(bytes);
    const Orientation turn = orientation();
    const bool is_cmyk = jpeg_.out_color_space == JCS_CMYK;
    if (!is_cmyk) jpeg_.out_color_space = JCS_RGB;
    call([&] { jpeg_start_decompress(&jpeg_); });

    RgbImage image =
        make_image({static_cast<int>(jpeg_.output_width), static_cast<int>(jpeg_.output_height)});
    std::vector<uint8_t> cmyk(is_cmyk ? image.width * 4 : 0);
    for (int64_t row = 0; row < image.height; ++row) {
      uint8_t* rgb = &image.pixels[row * image.width * kChannels];
      JSAMPROW line = is_cmyk ? cmyk.data() : rgb;
      call([&] { jpeg_read_scanlines(&jpeg_, &line, 1); });
      cmyk_to_rgb(cmyk, rgb);
    }
    return {std::move(image), turn};
  }

 private:
  static JpegReader& reader_of(j_common_ptr jpeg) {
    return *static_cast<JpegReader*>(jpeg->client_data);
  }

  static void on_error(j_common_ptr jpeg) {
    if (jpeg->err->msg_code == JWRN_JPEG_EOF) reader_of(jpeg).trap_.spring("the file is truncated");
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    reader_of(jpeg).trap_.spring(cause);
  }

  static void on_message(j_common_ptr jpeg, int /*level*/) {
    if (loses_pixels(jpeg->err->msg_code)) on_error(jpeg);
  }

  static void on_progress(j_common_ptr jpeg) {
    JpegReader& reader = reader_of(jpeg);
    if (reader.jpeg_.input_scan_number > kMaxScans) reader.trap_.spring("it has too many scans");
  }

  template <typename Calls>
  void call(const Calls& calls) {
    if (!trap_.run(calls)) fail<InvalidArgument>("it is a broken JPEG: {}", trap_.cause());
  }

  void read_header(std::string_view bytes) {
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg_, kExifMarker, 0xFFFF);
    jpeg_read_header(&jpeg_, TRUE);
  }

  Orientation orientation() const {
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(kExifPrefix)) return exif_orientation(data);
    }
    return {};
  }

  ErrorTrap trap_;
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  jpeg_decompress_struct jpeg_{};
};

}  // namespace

StoredImage decode_jpeg(std::string_view bytes) { return JpegReader().read(bytes); }
Size measure_jpeg(std::string_view bytes) { return JpegReader().measure(bytes); }

}  // namespace lockstep::image
