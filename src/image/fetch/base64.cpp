#include "image/fetch/base64.h"

#include <cstdint>

namespace lockstep::image {
namespace {

constexpr int kNoDigit = -1;

constexpr int digit_of(char c) {
  if (c >= 'A' && c <= 'Z') return c - 'A';
  if (c >= 'a' && c <= 'z') return c - 'a' + 26;
  if (c >= '0' && c <= '9') return c - '0' + 52;
  if (c == '+' || c == '-') return 62;
  if (c == '/' || c == '_') return 63;
  return kNoDigit;
}

}  // namespace

std::optional<std::string> decode_base64(std::string_view text) {
  text = text.substr(0, text.find_last_not_of("= \t\r\n") + 1);
  std::string bytes;
  bytes.reserve(text.size() / 4 * 3 + 2);
  uint32_t bits = 0;
  int unused_bits = 0;
  for (const char c : text) {
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    const int digit = digit_of(c);
    if (digit == kNoDigit) return std::nullopt;
    bits = bits << 6 | digit;
    unused_bits += 6;
    if (unused_bits < 8) continue;
    unused_bits -= 8;
    bytes += static_cast<char>(bits >> unused_bits);
  }
  return bytes;
}

}  // namespace lockstep::image
