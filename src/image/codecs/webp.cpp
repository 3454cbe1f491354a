#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "image/codecs/codecs.h"

namespace lockstep::image {
namespace {

[[noreturn]] void fail_broken(std::string_view cause) {
  fail<InvalidArgument>("it is a broken WebP: {}", cause);
}

// The header alone, since making a decoder allocates the whole canvas.
Size read_size(const WebPData& data) {
  Size size;
  if (WebPGetInfo(data.bytes, data.size, &size.width, &size.height) == 0) {
    fail_broken("its header is damaged");
  }
  check_size(size.width, size.height);
  return size;
}

Orientation orientation_of(const WebPDemuxer* file) {
  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(file, "EXIF", 1, &exif) == 0) return {};
  const Orientation orientation =
      exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
  WebPDemuxReleaseChunkIterator(&exif);
  return orientation;
}

}  // namespace

Size measure_webp(std::string_view bytes) {
  return read_size({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()});
}

// The decoder for animations takes a still image as one of one frame, and gives RGBA by default.
StoredImage decode_webp(std::string_view bytes) {
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const Size size = read_size(data);
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas;
  if (WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0) {
    fail_broken("the file is truncated or damaged");
  }
  if (size != Size{static_cast<int>(canvas.canvas_width), static_cast<int>(canvas.canvas_height)}) {
    fail_broken("it states two sizes");
  }
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0) {
    fail_broken("its pixels are damaged");
  }
  RgbImage image = make_image(size);
  lay_over_white({rgba, image.pixels.size() / kChannels * 4}, image.pixels);
  return {std::move(image), orientation_of(WebPAnimDecoderGetDemuxer(decoder.get()))};
}

}  // namespace lockstep::image
