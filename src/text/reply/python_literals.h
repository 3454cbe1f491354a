#pragma once

#include <string>
#include <string_view>

namespace lockstep::text {

/// Any other byte may be in the name of a function or of a keyword, since tools have names that
/// Python would refuse.
inline constexpr std::string_view kNotInPythonName = " \t\r\n\"'()[]{}<>,=*";

/// Respells Python's strings, True, False and None. JSON stays as it is.
std::string python_as_json(std::string_view text);

/// Takes off and returns what stands before the first comma that is in no string or bracket.
std::string_view take_python_argument(std::string_view& text);

}  // namespace lockstep::text
