#include "image/prompt.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "image/codecs/decode.h"
#include "image/fetch/source.h"

namespace lockstep::image {
namespace {

constexpr std::string_view kPlaceholder = "<image>";
constexpr std::string_view kBoundary = "<fake_token_around_image>";

/// An image, and the tokens that stand for it in a prompt.
struct Expansion {
  std::vector<TokenId> tokens;
  PlacedImage placed;
  int tiles = 0;
};

Hash128 hash_of(const RgbImage& image) {
  const std::string_view bytes(reinterpret_cast<const char*>(image.pixels.data()),
                               image.pixels.size());
  return hash_bytes(bytes,
                    {static_cast<uint64_t>(image.width), static_cast<uint64_t>(image.height)});
}

std::string spell_out(Grid grid, int tokens_per_tile) {
  std::string tile;
  for (int i = 0; i < tokens_per_tile; ++i) tile += kPlaceholder;
  std::string text;
  for (int row = 1; row <= grid.rows; ++row) {
    for (int column = 1; column <= grid.columns; ++column) {
      text += fmt::format("{}<row_{}_col_{}>{}", kBoundary, row, column, tile);
    }
    text += row < grid.rows ? "\n" : "\n\n";
  }
  return fmt::format("{0}{1}<global-img>{2}{1}", text, kBoundary, tile);
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// Copies a prompt from left to right, and notes where each tile goes.
class PromptWriter {
 public:
  PromptWriter(std::span<const TokenId> prompt, TokenId placeholder, int tokens_per_tile)
      : rest_(prompt), placeholder_(placeholder), tokens_per_tile_(tokens_per_tile) {}

  /// Puts an image in place of the next placeholder.
  void expand(Expansion image) {
    copy(before_placeholder(rest_));
    rest_ = rest_.subspan(1);
    write(std::move(image));
  }

  /// Passes over an image that is written out already. False if the next one is not this one.
  bool match(Expansion image) {
    const size_t lead = before_placeholder(image.tokens);
    if (before_placeholder(rest_) < lead) return false;
    copy(before_placeholder(rest_) - lead);
    const size_t length = image.tokens.size();
    if (rest_.size() < length || !std::ranges::equal(rest_.first(length), image.tokens)) {
      return false;
    }
    rest_ = rest_.subspan(length);
    write(std::move(image));
    return true;
  }

  bool has_another_tile() const {
    return !std::ranges::search_n(rest_, tokens_per_tile_, placeholder_).empty();
  }

  bool has_only_placeholders(size_t count) const {
    return !has_another_tile() && std::cmp_equal(std::ranges::count(rest_, placeholder_), count);
  }

  ImagePrompt finish() && {
    copy(rest_.size());
    return std::move(result_);
  }

 private:
  size_t before_placeholder(std::span<const TokenId> tokens) const {
    return std::ranges::find(tokens, placeholder_) - tokens.begin();
  }

  void copy(size_t count) {
    result_.tokens.insert(result_.tokens.end(), rest_.begin(), rest_.begin() + count);
    rest_ = rest_.subspan(count);
  }

  void write(Expansion image) {
    size_t offset = 0;
    for (int tile = 0; tile < image.tiles; ++tile) {
      offset += before_placeholder(std::span(image.tokens).subspan(offset));
      image.placed.tile_positions.push_back(static_cast<int>(result_.tokens.size() + offset));
      offset += tokens_per_tile_;
    }
    result_.tokens.insert(result_.tokens.end(), image.tokens.begin(), image.tokens.end());
    result_.images.push_back(std::move(image.placed));
  }

  std::span<const TokenId> rest_;
  TokenId placeholder_;
  int tokens_per_tile_;
  ImagePrompt result_;
};

/// Expands the images of one prompt, while they fit in it.
class Expander {
 public:
  Expander(const Processor& processor, const text::Tokenizer& tokenizer, int max_model_len)
      : processor_(processor), tokenizer_(tokenizer), max_model_len_(max_model_len) {}

  Expansion expand(Image image) {
    const RgbImage pixels = pixels_of(image);
    const Grid grid = processor_.grid(size_of(pixels));
    // Checked image by image, so that a request with thousands doesn't load them all.
    tokens_ += int64_t{grid.tiles()} * processor_.tokens_per_tile();
    if (tokens_ > max_model_len_) {
      fail<InvalidArgument>("with it the images take {} tokens; max_model_len is {}", tokens_,
                            max_model_len_);
    }
    return {tokenizer_.encode(spell_out(grid, processor_.tokens_per_tile()), false),
            {std::move(image), hash_of(pixels)},
            grid.tiles()};
  }

 private:
  const Processor& processor_;
  const text::Tokenizer& tokenizer_;
  int max_model_len_;
  int64_t tokens_ = 0;
};

TokenId special_token(const text::Tokenizer& tokenizer, std::string_view spelling) {
  const std::vector<TokenId> ids = tokenizer.encode(spelling, /*add_special_tokens=*/false);
  if (ids.size() != 1) fail<InvalidArgument>("the model's tokenizer has no token {}", spelling);
  return ids[0];
}

}  // namespace

ImagePrompt place_images(std::vector<TokenId> tokens, std::vector<Image> images,
                         const Access& access, const Processor& processor,
                         const text::Tokenizer& tokenizer, int max_model_len) {
  const TokenId placeholder = special_token(tokenizer, kPlaceholder);
  const int64_t placeholders = std::ranges::count(tokens, placeholder);
  const bool is_expanded = placeholders >= processor.tokens_per_tile() && !images.empty() &&
                           std::ranges::count(tokens, special_token(tokenizer, kBoundary)) > 0;
  if (!is_expanded && placeholders != std::ssize(images)) {
    fail<InvalidArgument>("the prompt has {}, but the request has {}",
                          counted(placeholders, "<image> placeholder"),
                          counted(std::ssize(images), "image"));
  }

  Expander expander(processor, tokenizer, max_model_len);
  PromptWriter writer(tokens, placeholder, processor.tokens_per_tile());
  for (size_t index = 0; index < images.size(); ++index) {
    try {
      Expansion image = expander.expand(load(std::move(images[index]), access));
      const int tiles = image.tiles;
      // A chat's exact prefix has its images written out, and the turns after it have not.
      if (!is_expanded || writer.has_only_placeholders(images.size() - index)) {
        writer.expand(std::move(image));
      } else if (!writer.match(std::move(image))) {
        fail<InvalidArgument>("the prompt's placeholders are expanded already, but not for its {}",
                              counted(tiles, "tile"));
      }
    } catch (const InvalidArgument& error) {
      fail<InvalidArgument>("image {}: {}", index + 1, error.what());
    }
  }
  // A lone <image> may remain: the model sampled it, and this prompt scores or resumes its output.
  if (writer.has_another_tile()) {
    fail<InvalidArgument>("the prompt is expanded for more than the request's {}",
                          counted(std::ssize(images), "image"));
  }
  return std::move(writer).finish();
}

std::vector<uint8_t> TileCutter::cut(const Processor& processor,
                                     std::span<const PlacedImage> images, size_t tile) {
  auto image = images.begin();
  for (; tile >= image->tile_positions.size(); ++image) tile -= image->tile_positions.size();
  if (hash_ != image->hash) {
    tiles_ = processor.tiles(pixels_of(image->source));
    hash_ = image->hash;
  }
  std::vector<uint8_t> pixels = tiles_.at(tile).pixels;
  if (tile + 1 == tiles_.size()) *this = {};
  return pixels;
}

}  // namespace lockstep::image
