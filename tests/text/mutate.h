#pragma once

#include <rapidcheck.h>

#include <string>
#include <vector>

namespace lockstep::text {

/// Inside a property: a number in [0, end), at any size.
inline size_t draw_below(size_t end) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<size_t>(0, end));
}

/// Inside a property: `text` with a few stretches cut out, copied, or replaced by one of `words`.
inline std::string mutate(std::string text, const std::vector<std::string>& words) {
  for (size_t edits = 1 + draw_below(3); edits > 0; --edits) {
    const std::string copy = text.substr(draw_below(text.size()), draw_below(12));
    const std::string insertion = draw_below(4) == 0 ? copy : words[draw_below(words.size())];
    text.replace(draw_below(text.size()), draw_below(4), insertion);
  }
  return text;
}

}  // namespace lockstep::text
