#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::text::jinja {

struct Token {
  enum class Kind {
    kText,    ///< Between tags, with white space already trimmed.
    kSymbol,  ///< An operator or bracket, or one of {{ }} {% %}.
    kName,
    kString,  ///< With its escapes resolved.
    kNumber,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

/// Cuts a template into tokens, with trim_blocks and lstrip_blocks on. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

/// Throws InvalidArgument: "line 3: <cause>".
[[noreturn]] void fail_at(int line, std::string_view cause);

}  // namespace lockstep::text::jinja
