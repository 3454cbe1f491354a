#pragma once

#include <vector>

#include "base/hash.h"
#include "image/fetch/access.h"
#include "image/processor.h"
#include "lockstep/request.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::image {

/// Its tiles would take far more memory than its file, so they are cut only when they are needed.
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

}  // namespace lockstep::image
