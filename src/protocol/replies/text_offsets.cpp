#include "protocol/replies/text_offsets.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

namespace lockstep::protocol {
namespace {

struct Spelling {
  size_t begin = 0;
  size_t size = 0;
};

// A token stands at the start of the text, unless the last `lost_bytes` of tokens were not found or
// a special token has swallowed white space.
std::optional<Spelling> find_spelling(std::string_view text, std::string_view token,
                                      size_t lost_bytes) {
  constexpr size_t kMaxGap = 256;
  constexpr size_t kMaxGrowth = 4;  // Of a character, when it is decomposed or replaced.
  if (text.starts_with(token)) return Spelling{0, token.size()};
  // SentencePiece puts a space before the first word.
  if (token.starts_with(' ') && text.starts_with(token.substr(1)))
    return Spelling{0, token.size() - 1};
  const size_t spaces = std::min(text.substr(0, kMaxGap).find_first_not_of(" \t\r\n"), kMaxGap);
  const size_t gap = std::min(spaces + kMaxGrowth * lost_bytes, kMaxGap);
  const size_t begin = text.substr(0, gap + token.size()).find(token);
  if (begin == std::string_view::npos) return std::nullopt;
  return Spelling{begin, token.size()};
}

}  // namespace

void TextOffsets::add_prompt(std::string_view text, std::span<const TokenId> tokens) {
  size_t lost_bytes = 0;
  for (const TokenId token : tokens) {
    const std::string bytes = names_.bytes(token);
    const std::optional<Spelling> found = find_spelling(text, bytes, lost_bytes);
    lost_bytes = found ? 0 : lost_bytes + bytes.size();
    const auto [begin, size] = found.value_or(Spelling());
    pass(text.substr(0, begin));
    offsets_.push_back(characters_);
    pass(text.substr(begin, size));
    text.remove_prefix(begin + size);
  }
  pass(text);
}

// They are counted and not looked for, since a stream's text may lag behind its tokens.
void TextOffsets::add_output(std::span<const TokenId> tokens) {
  for (const TokenId token : tokens) {
    offsets_.push_back(characters_);
    if (!skip_special_tokens_ || !names_.is_special(token)) pass(names_.bytes(token));
  }
}

std::vector<int64_t> TextOffsets::take() { return std::exchange(offsets_, {}); }

// A byte that continues no character becomes one of its own, U+FFFD.
void TextOffsets::pass(std::string_view bytes) {
  for (const unsigned char byte : bytes) {
    const int length = std::countl_one(byte);
    if (length == 1 && missing_bytes_ > 0) {
      --missing_bytes_;
      continue;
    }
    ++characters_;
    missing_bytes_ = byte >= 0xC2 && byte <= 0xF4 ? length - 1 : 0;
  }
}

}  // namespace lockstep::protocol
