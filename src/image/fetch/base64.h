#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::image {

/// Takes the standard and the URL-safe alphabet, with or without padding and line breaks. Nothing
/// if `text` holds any other character.
std::optional<std::string> decode_base64(std::string_view text);

}  // namespace lockstep::image
