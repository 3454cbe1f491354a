#pragma once

#include <string_view>

#include "base/json/json.h"

namespace lockstep::server {

/// Throws InvalidArgument.
std::string percent_decode(std::string_view text);

/// Without the query, and without a slash at its end.
std::string_view path_of(std::string_view target);

/// The members of the body, which is a JSON object or empty, and the query's parameters as further
/// ones: booleans and integers where they read as such, and a list where one is repeated. Throws
/// InvalidArgument.
Json parse_arguments(std::string_view target, std::string_view body);

}  // namespace lockstep::server
