#include "lockstep/image_processor.h"

#include "engine/setup/options.h"
#include "image/codecs/decode.h"
#include "image/fetch/source.h"
#include "image/processor.h"

namespace lockstep {

struct ImageProcessor::State {
  image::Processor processor;
  image::Access access;
};

ImageProcessor::ImageProcessor(const EngineOptions& options) {
  const EngineOptions resolved =
      engine::resolve_options(options, weights::ModelFiles::kConfigAndTokenizer);
  state_ = std::make_shared<State>(
      State{image::Processor::load(resolved.model), image::Access(resolved)});
}

int ImageProcessor::tile_size() const { return state_->processor.tile_size(); }

std::vector<float> ImageProcessor::pixel_values(Image image) const {
  const auto& [processor, access] = *state_;
  const Image loaded = image::load(std::move(image), access);
  std::vector<float> values;
  for (const RgbImage& tile : processor.tiles(image::pixels_of(loaded))) {
    for (int channel = 0; channel < image::kChannels; ++channel) {
      for (size_t at = channel; at < tile.pixels.size(); at += image::kChannels) {
        values.push_back(processor.normalization()[channel][tile.pixels[at]]);
      }
    }
  }
  return values;
}

}  // namespace lockstep
