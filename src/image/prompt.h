#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/hash.h"
#include "image/fetch/access.h"
#include "image/processor.h"
#include "lockstep/request.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::image {

/// An image and its place in a prompt. A TileCutter makes its tiles later.
struct PlacedImage {
  Image source;  ///< Never a reference, and known to decode.
  Hash128 hash;  ///< Of its size and pixels, whatever file they came in.
  /// For each tile, the first of the tokens_per_tile() tokens that it stands in for.
  std::vector<int> tile_positions;
};

struct ImagePrompt {
  std::vector<TokenId> tokens;
  std::vector<PlacedImage> images;  ///< An image token outside their tiles is a plain token.
};

/// Loads and checks the images, and puts each one's tokens in place of its <image>, unless
/// the prompt has them already. `tokens` may come from text or a chat: the placeholder is a special
/// token, so expanding it changes none around it. Throws InvalidArgument, which names the image,
/// also if the counts differ (with no images too) or the images alone exceed `max_model_len`.
ImagePrompt place_images(std::vector<TokenId> tokens, std::vector<Image> images,
                         const Access& access, const Processor& processor,
                         const text::Tokenizer& tokenizer, int max_model_len);

/// Makes the pixels of tiles when a step needs them. The tiles of an image may take a hundred times
/// the memory of its file, so a waiting request keeps only its files, and this keeps the tiles of
/// one image at a time.
class TileCutter {
 public:
  /// `tile` counts through all the images.
  std::vector<uint8_t> cut(const Processor& processor, std::span<const PlacedImage> images,
                           size_t tile);

 private:
  std::optional<Hash128> hash_;
  std::vector<RgbImage> tiles_;
};

}  // namespace lockstep::image
