#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <vector>

#include "image/resize.h"
#include "lockstep/image.h"

namespace lockstep {
class Json;
}

namespace lockstep::image {

/// The crops of an image. 0 by 0 if it is not cut.
struct Grid {
  int rows = 0;
  int columns = 0;

  /// The crops row by row, then an overview of the whole image.
  int tiles() const { return rows * columns + 1; }
};

/// The encoder's input for each channel and each value of its byte.
using Normalization = std::array<std::array<float, 256>, 3>;

/// Resizes, cuts and normalises images as transformers' Idefics3 processor does on Pillow, to the
/// bit. Any thread may use it.
class Processor {
 public:
  /// From processor_config.json and preprocessor_config.json. Throws ModelError.
  static Processor load(const std::filesystem::path& folder);
  /// Nothing if the folder has neither file, as when only the model was saved. The engine then
  /// serves text alone.
  static std::optional<Processor> load_if_present(const std::filesystem::path& folder);

  /// Throws ModelError unless it makes the tiles that a vision encoder takes.
  void check_fits(int model_tile_size, int model_tokens_per_tile) const;

  int tile_size() const { return tile_size_; }
  int tokens_per_tile() const { return tokens_per_tile_; }
  const Normalization& normalization() const { return normalization_; }

  Grid grid(Size image) const;
  /// Squares of tile_size(), each of which the vision encoder takes alone.
  std::vector<RgbImage> tiles(RgbImage image) const;

  bool operator==(const Processor&) const = default;

 private:
  Processor(const Json& config, const Json& image_seq_len);

  Size scaled_size(Size image) const;
  Size in_whole_tiles(Size scaled) const;

  int tile_size_;
  int tokens_per_tile_;
  bool splits_;
  Filter filter_;
  Normalization normalization_;
  // An image is first scaled to one of these, or to neither.
  std::optional<int> longest_edge_;
  std::optional<Size> fixed_size_;
};

}  // namespace lockstep::image
