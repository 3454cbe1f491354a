#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Python's string operations, on UTF-8.
namespace lockstep::text::jinja::strings {

inline constexpr size_t kNotFound = std::string_view::npos;

using Parts = std::vector<std::string_view>;
/// The characters to strip, or the separator to split at. Nothing means white space.
using Delimiter = std::optional<std::string_view>;

std::string_view lstrip(std::string_view text, Delimiter characters = {});
std::string_view rstrip(std::string_view text, Delimiter characters = {});
std::string_view strip(std::string_view text, Delimiter characters = {});

/// A negative limit is none.
Parts split(std::string_view text, Delimiter separator, int64_t max_splits = -1);
Parts rsplit(std::string_view text, Delimiter separator, int64_t max_splits);
Parts split_lines(std::string_view text);
std::string replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t max_count = -1);
/// std::string_view::find, in linear time.
size_t find(std::string_view text, std::string_view part);

std::string upper(std::string_view text);
std::string lower(std::string_view text);
std::string capitalize(std::string_view text);
std::string title(std::string_view text);
std::string escape_html(std::string_view text);

}  // namespace lockstep::text::jinja::strings
