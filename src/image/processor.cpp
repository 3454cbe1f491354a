#include "image/processor.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json/json.h"
#include "base/os/float_mode.h"
#include "weights/files/model_folder.h"

namespace lockstep::image {
namespace {

// The defaults and the limit of transformers' Idefics3 processor.
constexpr int kDefaultTileSize = 364;
constexpr int kDefaultTokensPerTile = 169;
constexpr int kLongestEdge = 4096;

bool is_on(const Json& config, std::string_view key) {
  return config[key].is_null() || config[key].as_bool();
}

int length_of(const Json& value, std::string_view key) {
  const double length = value.is_number() ? value.as_double() : 0;
  if (length < 1 || length > kMaxSide || length != std::floor(length)) {
    fail<InvalidArgument>("{} must be a whole number from 1 to {}, not {}", key, kMaxSide,
                          value.excerpt());
  }
  return static_cast<int>(length);
}

int edge_of(const Json& config, std::string_view key, int fallback) {
  if (config[key].is_null()) return fallback;
  return length_of(config[key]["longest_edge"], fmt::format("{}.longest_edge", key));
}

Filter filter_of(const Json& resample) {
  if (resample.is_null()) return Filter::kLanczos;
  for (const Filter filter : {Filter::kLanczos, Filter::kBilinear, Filter::kBicubic}) {
    if (resample.is_number() && resample.as_double() == static_cast<int>(filter)) return filter;
  }
  fail<InvalidArgument>("resample must be 1 (Lanczos), 2 (bilinear) or 3 (bicubic), not {}",
                        resample.excerpt());
}

float channel_value(const Json& config, std::string_view key, int channel) {
  const Json& value = config[key];
  if (value.is_null()) return 0.5F;
  const bool has_three = value.is_array() && value.as_array().size() == kChannels;
  const Json& own = has_three ? value.as_array()[channel] : value;
  if (!own.is_number()) {
    fail<InvalidArgument>("{} must be one number or three, not {}", key, value.excerpt());
  }
  return static_cast<float>(own.as_double());
}

// As the processor does it: rescaled in float64, then normalised in float32.
Normalization normalization_of(const Json& config) {
  const DefaultFloatMode float_mode;
  const Json& factor = config["rescale_factor"];
  double scale = 1;
  if (is_on(config, "do_rescale")) scale = factor.is_null() ? 1.0 / 255 : factor.as_double();
  const bool normalizes = is_on(config, "do_normalize");
  Normalization table;
  for (int channel = 0; channel < kChannels; ++channel) {
    const float mean = normalizes ? channel_value(config, "image_mean", channel) : 0;
    const float deviation = normalizes ? channel_value(config, "image_std", channel) : 1;
    if (deviation == 0) fail<InvalidArgument>("image_std must not be 0");
    for (int byte = 0; byte < 256; ++byte) {
      table[channel][byte] = (static_cast<float>(byte * scale) - mean) / deviation;
    }
  }
  return table;
}

/// `size` in proportion, with a longer side of `edge`. The shorter one is rounded down, even to 0.
Size with_longest_edge(Size size, int edge) {
  const double aspect = static_cast<double>(size.width) / size.height;
  if (size.width >= size.height) return {edge, static_cast<int>(edge / aspect)};
  return {static_cast<int>(edge * aspect), edge};
}

Size at_least_one_pixel(Size size) { return {std::max(size.width, 1), std::max(size.height, 1)}; }

int round_up(int length, int step) { return (length + step - 1) / step * step; }

RgbImage crop(const RgbImage& image, int64_t left, int64_t top, int edge) {
  RgbImage tile = make_image({edge, edge});
  for (int64_t y = 0; y < edge; ++y) {
    std::copy_n(&image.pixels[((top + y) * image.width + left) * kChannels], edge * kChannels,
                &tile.pixels[y * edge * kChannels]);
  }
  return tile;
}

}  // namespace

Processor Processor::load(const std::filesystem::path& folder) try {
  const Json outer = read_model_json(folder / "processor_config.json").value_or(Json::Object{});
  // transformers 5 saves one file, where earlier versions saved two.
  const std::optional<Json> config = outer["image_processor"].is_null()
                                         ? read_model_json(folder / "preprocessor_config.json")
                                         : outer["image_processor"];
  if (!config) fail<InvalidArgument>("there is no preprocessor_config.json");
  return {config->as_object(), outer["image_seq_len"]};
} catch (const InvalidArgument& error) {
  fail<ModelError>("cannot load the image processor in {}: {}", folder.string(), error.what());
}

std::optional<Processor> Processor::load_if_present(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const char* file : weights::kImageFiles) {
    if (std::filesystem::exists(folder / file, ignored)) return load(folder);
  }
  return std::nullopt;
}

void Processor::check_fits(int model_tile_size, int model_tokens_per_tile) const {
  if (tile_size_ == model_tile_size && tokens_per_tile_ == model_tokens_per_tile) return;
  fail<ModelError>(
      "the image processor makes tiles of {} pixels (max_image_size) and {} tokens "
      "(image_seq_len), but the model takes those of {} and {}",
      tile_size_, tokens_per_tile_, model_tile_size, model_tokens_per_tile);
}

Processor::Processor(const Json& config, const Json& image_seq_len)
    : tile_size_(edge_of(config, "max_image_size", kDefaultTileSize)),
      tokens_per_tile_(image_seq_len.is_null() ? kDefaultTokensPerTile
                                               : length_of(image_seq_len, "image_seq_len")),
      splits_(is_on(config, "do_image_splitting")),
      filter_(filter_of(config["resample"])),
      normalization_(normalization_of(config)) {
  if (!is_on(config, "do_resize")) return;
  const Json& size = config["size"];
  if (size.is_null() || !size["longest_edge"].is_null()) {
    longest_edge_ = edge_of(config, "size", 4 * kDefaultTileSize);
  } else {
    fixed_size_ = {length_of(size["width"], "size.width"),
                   length_of(size["height"], "size.height")};
  }
}

Size Processor::scaled_size(Size image) const {
  if (!longest_edge_) return fixed_size_.value_or(image);
  Size size = with_longest_edge(image, *longest_edge_);
  int& shorter = image.width >= image.height ? size.height : size.width;
  shorter = round_up(shorter, 2);
  size = at_least_one_pixel(size);
  if (std::max(size.width, size.height) <= kLongestEdge) return size;
  return at_least_one_pixel(with_longest_edge(size, kLongestEdge));
}

Size Processor::in_whole_tiles(Size scaled) const {
  if (!splits_) return {tile_size_, tile_size_};
  const int edge = round_up(std::max(scaled.width, scaled.height), tile_size_);
  const Size size = at_least_one_pixel(with_longest_edge(scaled, edge));
  return {round_up(size.width, tile_size_), round_up(size.height, tile_size_)};
}

Grid Processor::grid(Size image) const {
  const DefaultFloatMode float_mode;
  const Size size = in_whole_tiles(scaled_size(image));
  if (size == Size{tile_size_, tile_size_}) return {};
  return {size.height / tile_size_, size.width / tile_size_};
}

std::vector<RgbImage> Processor::tiles(RgbImage image) const {
  const DefaultFloatMode float_mode;
  const Grid crops = grid(size_of(image));
  const Size scaled = scaled_size(size_of(image));
  image = resize(resize(std::move(image), scaled, filter_), in_whole_tiles(scaled), filter_);
  std::vector<RgbImage> tiles;
  for (int row = 0; row < crops.rows; ++row) {
    for (int column = 0; column < crops.columns; ++column) {
      tiles.push_back(crop(image, column * tile_size_, row * tile_size_, tile_size_));
    }
  }
  tiles.push_back(resize(std::move(image), {tile_size_, tile_size_}, filter_));
  return tiles;
}

}  // namespace lockstep::image
