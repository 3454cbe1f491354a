// Images, and the processor that cuts them into tiles.

#include "binding/binding.h"
#include "lockstep/image_processor.h"

namespace lockstep::python {

void bind_images(nb::module_& module) {
  module.attr("MAX_IMAGE_PIXELS") = RgbImage::kMaxPixels;
  nb::class_<AnyImage>(module, "Image")
      .def_static(
          "of_reference",
          [](const nb::bytes& text) {
            return AnyImage{ImageReference{std::string(view_of(text))}};
          },
          "text"_a)
      .def_static(
          "of_file",
          [](const nb::bytes& file) { return AnyImage{EncodedImage{std::string(view_of(file))}}; },
          "file"_a)
      .def_static(
          "of_rgb",
          [](int width, int height, const nb::bytes& pixels) {
            const auto* first = static_cast<const uint8_t*>(pixels.data());
            return AnyImage{RgbImage{width, height, {first, first + pixels.size()}}};
          },
          "width"_a, "height"_a, "pixels"_a);

  nb::class_<ImageProcessor>(module, "ImageProcessor")
      .def(nb::new_([](const EngineOptions& options) {
             return abandonable([options] { return ImageProcessor(options); });
           }),
           "options"_a)
      .def_prop_ro("tile_size", &ImageProcessor::tile_size)
      .def(
          "pixel_values",
          [](const ImageProcessor& self, const AnyImage& given) {
            const auto values = without_gil([&] { return self.pixel_values(given.content); });
            return nb::bytes(values.data(), values.size() * sizeof(float));
          },
          "image"_a);
}

}  // namespace lockstep::python
