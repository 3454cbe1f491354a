#pragma once

#include <string>
#include <string_view>

/// `tokenizers` matches patterns by Unicode 16, finds digits by Unicode 17 and normalises by
/// Unicode 9. Debian 12's PCRE2 knows Unicode 14, and its utf8proc Unicode 15. These are the
/// differences, each as the inside of a PCRE2 character class.
namespace lockstep::text::unicode {

/// What Unicode 15 and 16 added to a general category, such as "L" or "Nd"; "" is all of them.
std::string recent_characters(std::string_view category);

/// The script Han in Unicode 16. PCRE2's own \p{Han} also takes the punctuation that goes with it.
inline constexpr std::string_view kHan =
    R"(\x{2E80}-\x{2E99}\x{2E9B}-\x{2EF3}\x{2F00}-\x{2FD5}\x{3005}\x{3007}\x{3021}-\x{3029})"
    R"(\x{3038}-\x{303B}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FA6D}\x{FA70}-\x{FAD9})"
    R"(\x{16FE2}-\x{16FE3}\x{16FF0}-\x{16FF1}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B739})"
    R"(\x{2B740}-\x{2B81D}\x{2B820}-\x{2CEA1}\x{2CEB0}-\x{2EBE0}\x{2EBF0}-\x{2EE5D})"
    R"(\x{2F800}-\x{2FA1D}\x{30000}-\x{3134A}\x{31350}-\x{323AF})";

/// The numeric characters that Unicode 17 added.
inline constexpr std::string_view kNewestDigits = R"(\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6})";

/// The characters that Unicode 9 lacks and later versions reorder, compose or decompose.
std::string unnormalized_characters();

}  // namespace lockstep::text::unicode
