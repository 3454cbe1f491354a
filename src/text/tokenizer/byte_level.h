#pragma once

#include <optional>
#include <string>
#include <string_view>

/// GPT-2's alphabet, which spells each byte as a printable character: a space is "Ġ".
namespace lockstep::text::byte_level {

std::string spell(std::string_view bytes);
/// Nothing if a character is not in the alphabet.
std::optional<std::string> bytes_of(std::string_view spelling);

}  // namespace lockstep::text::byte_level
