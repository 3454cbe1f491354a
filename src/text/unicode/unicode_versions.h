#pragma once

#include <string>
#include <string_view>

/// `tokenizers` matches patterns by Unicode 16, finds digits by Unicode 17 and normalises by
/// Unicode 9. Debian 12's PCRE2 knows Unicode 14, and its utf8proc Unicode 15. These are the
/// differences, each as the inside of a PCRE2 character class.
namespace lockstep::text::unicode {

/// What Unicode 15 and 16 added to a general category, such as "L" or "Nd"; "" is all of them.
std::string recent_characters(std::string_view category);

/// The numeric characters that Unicode 17 added.
inline constexpr std::string_view kNewestDigits = R"(\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6})";

/// The characters that Unicode 9 lacks and later versions reorder, compose or decompose.
std::string unnormalized_characters();

}  // namespace lockstep::text::unicode
