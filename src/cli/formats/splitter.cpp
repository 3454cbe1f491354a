#include "cli/formats/splitter.h"

#include <algorithm>

namespace lockstep::cli {

std::string_view LineCounter::take(std::string_view& bytes) {
  const auto is_line_end = [](char c) { return c == '\n' || c == '\r'; };
  if (last_ == '\n' || (last_ == '\r' && !bytes.starts_with('\n'))) ++line_;
  const size_t length = std::ranges::find_if(bytes, is_line_end) - bytes.begin();
  const std::string_view part = bytes.substr(0, length + 1);
  bytes.remove_prefix(part.size());
  last_ = part.back();
  return part;
}

}  // namespace lockstep::cli
