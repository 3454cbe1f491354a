#include "text/tokenizer/byte_level.h"

#include <array>
#include <cstdint>

#include "text/unicode/utf8.h"

namespace lockstep::text::byte_level {
namespace {

constexpr int kNumUnprintable = 68;

/// Printable Latin-1 stands for itself. The other bytes take the code points from 256 on.
struct Alphabet {
  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t next_spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letter_of[byte] = printable ? byte : next_spare++;
      byte_of[letter_of[byte]] = byte;
    }
  }

  std::array<char32_t, 256> letter_of{};
  std::array<int, 256 + kNumUnprintable> byte_of{};
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) utf8::append(spelling, kAlphabet.letter_of[byte]);
  return spelling;
}

std::optional<std::string> bytes_of(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t letter = utf8::code_point(utf8::pop_front(spelling));
    if (letter >= kAlphabet.byte_of.size() || kAlphabet.byte_of[letter] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of[letter]);
  }
  return bytes;
}

}  // namespace lockstep::text::byte_level
