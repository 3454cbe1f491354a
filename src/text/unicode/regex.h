#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json/json.h"

struct pcre2_real_code_8;

namespace lockstep::text {

/// A compiled PCRE2 pattern for valid UTF-8. Copies are cheap, and any thread may use one.
class Regex {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  /// In PCRE2's own syntax. Throws InvalidArgument.
  explicit Regex(const std::string& pattern);
  /// In the syntax of Oniguruma, which `tokenizers` uses. Refuses what PCRE2 reads differently.
  static Regex from_oniguruma(std::string_view pattern);
  static Regex literal(std::string_view text);
  /// {"String": ...} or {"Regex": ...}, as in tokenizer.json.
  static Regex from_json(const Json& pattern);

  std::optional<Match> find(std::string_view text, size_t from = 0) const;

  /// Calls visit(part, is_match) on parts that add up to `text`. Only a match can be empty.
  template <typename Visit>
  void partition(std::string_view text, Visit&& visit) const {
    size_t done = 0;
    for (auto match = find(text); match; match = find_after(text, *match)) {
      if (done < match->begin) visit(text.substr(done, match->begin - done), false);
      visit(text.substr(match->begin, match->end - match->begin), true);
      done = match->end;
    }
    if (done < text.size()) visit(text.substr(done), false);
  }

  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  std::optional<Match> find_after(std::string_view text, Match last) const;

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace lockstep::text
