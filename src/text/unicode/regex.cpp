#include "text/unicode/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cctype>
#include <cstdint>
#include <limits>
#include <new>

#include "base/error.h"
#include "text/unicode/unicode_versions.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

std::string describe(int error) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

/// What a match writes to, so one per thread.
struct Matcher {
  Matcher() {
    if (!data || !context) throw std::bad_alloc();
    // The default limit would fail a long run of spaces, though it is matched in linear time.
    pcre2_set_match_limit(context.get(), std::numeric_limits<uint32_t>::max());
  }

  std::shared_ptr<pcre2_match_data> data{pcre2_match_data_create(1, nullptr),
                                         pcre2_match_data_free};
  std::shared_ptr<pcre2_match_context> context{pcre2_match_context_create(nullptr),
                                               pcre2_match_context_free};
};

/// Rewrites an Oniguruma pattern so that PCRE2 matches the same text.
class Translator {
 public:
  explicit Translator(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  std::string run() && {
    while (!rest_.empty()) {
      if (rest_.front() == '\\' && rest_.size() > 1) {
        translate_escape();
      } else {
        copy_character();
      }
    }
    return std::move(result_);
  }

 private:
  static constexpr std::string_view kOtherIntersections =
      "an intersection of classes other than [A&&[B]]";

  [[noreturn]] void refuse(std::string_view construct) const {
    fail<InvalidArgument>("{} in the pattern {} is not supported", construct,
                          Json(pattern_).excerpt());
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void copy_character() {
    if (in_class_ && rest_.starts_with('[')) refuse("a nested character class");
    if (in_class_ && rest_.starts_with("&&")) return begin_intersection();
    if (is_intersecting_ && rest_.starts_with(']')) return end_intersection();
    if (!in_class_ && rest_.starts_with("}+")) refuse("a repeated interval, {n,m}+,");
    if (!in_class_ && rest_.starts_with("{,")) refuse("an interval with no minimum");
    if (!in_class_ && rest_.starts_with("(?m")) refuse("the option (?m)");
    if (rest_.front() == '[') {
      in_class_ = true;
      class_start_ = result_.size();
    }
    if (rest_.front() == ']') in_class_ = false;
    result_ += take(1);
  }

  // [A&&[B]] is a character of A that, on looking back, is one of B too.
  void begin_intersection() {
    const std::string_view first = std::string_view(result_).substr(class_start_);
    if (is_intersecting_ || first == "[" || first.starts_with("[^") || !rest_.starts_with("&&["))
      refuse(kOtherIntersections);
    take(3);
    result_.insert(class_start_, "(?:");
    result_ += "](?<=[";
    is_intersecting_ = true;
  }

  void end_intersection() {
    if (take(2) != "]]") refuse(kOtherIntersections);
    result_ += "]))";
    in_class_ = is_intersecting_ = false;
  }

  void translate_escape() {
    const std::string_view escape = take(2);
    switch (escape[1]) {
      // PCRE2's own \s also takes U+180E, which stopped being a space in Unicode 6.3.
      case 's': return add_property("White_Space", false);
      case 'S': return add_property("White_Space", true);
      case 'd': return add_property("Nd", false);
      case 'D': return add_property("Nd", true);
      case 'p':
      case 'P': return add_property(take_braced(escape), escape[1] == 'P');
      case 'u': result_ += fmt::format("\\x{{{}}}", take(4)); return;
      case 'x': result_ += fmt::format("\\x{{{}}}", take_braced("\\x without braces")); return;
      default: break;
    }
    const bool is_letter = std::isalpha(static_cast<uint8_t>(escape[1])) != 0;
    if (is_letter && std::string_view("tnrfaeAzZ").find(escape[1]) == std::string_view::npos) {
      refuse(escape);
    }
    result_ += escape;
  }

  std::string_view take_braced(std::string_view construct) {
    const size_t close = rest_.find('}');
    if (!rest_.starts_with('{') || close == std::string_view::npos) refuse(construct);
    return take(close + 1).substr(1, close - 1);
  }

  void add_property(std::string_view name, bool negated) {
    if (name == "Han") return add_class(unicode::kHan, negated);
    // Of a script, PCRE2 takes other characters than Oniguruma does.
    const bool is_category = name.size() <= 2 && name.find_first_of("LMNPSZ") == 0;
    if (!is_category && name != "White_Space" && name != "Alphabetic") {
      refuse(fmt::format("the property {}", name));
    }
    const std::string recent = unicode::recent_characters(name);
    if (!recent.empty()) return add_class(fmt::format("\\p{{{}}}{}", name, recent), negated);
    result_ += fmt::format("\\{}{{{}}}", negated ? 'P' : 'p', name);
  }

  void add_class(std::string_view characters, bool negated) {
    if (in_class_ && negated) refuse("a negated category inside a class");
    result_ +=
        in_class_ ? std::string(characters) : fmt::format("[{}{}]", negated ? "^" : "", characters);
  }

  std::string_view pattern_;
  std::string_view rest_;
  std::string result_;
  bool in_class_ = false;
  bool is_intersecting_ = false;
  size_t class_start_ = 0;  // In `result_`.
};

}  // namespace

Regex::Regex(const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  // In Oniguruma, ^ and $ always match at line breaks.
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), kOptions,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail<InvalidArgument>("bad pattern {}: {}", Json(pattern).excerpt(), describe(error));
  // Where executable memory is forbidden this fails, and the interpreter matches instead.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Regex Regex::from_oniguruma(std::string_view pattern) {
  // DeepSeek-V2's split would try again from each space of a run that doesn't end a line.
  if (pattern == R"(\s+$)") return Regex(R"(\p{White_Space}+$|\p{White_Space}+(*SKIP)(*FAIL))");
  return Regex(Translator(pattern).run());
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  while (!text.empty()) {
    pattern += fmt::format("\\x{{{:X}}}", uint32_t{utf8::code_point(utf8::pop_front(text))});
  }
  return Regex(pattern);
}

Regex Regex::from_json(const Json& pattern) {
  if (const Json* text = pattern.find("String")) return literal(text->as_string());
  return from_oniguruma(pattern.at("Regex").as_string());
}

std::optional<Regex::Match> Regex::find(std::string_view text, size_t from) const {
  if (text.empty()) return std::nullopt;
  thread_local const Matcher matcher;
  const auto match = [&](uint32_t options) {
    // PCRE2's own check of the encoding would read the rest of the text at every call.
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, matcher.data.get(), matcher.context.get());
  };
  int status = match(0);
  // A repeated group fills the JIT's small stack. The interpreter backtracks on the heap.
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) fail<InvalidArgument>("cannot tokenize the text: {}", describe(status));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(matcher.data.get());
  return Match{bounds[0], bounds[1]};
}

std::optional<Regex::Match> Regex::find_after(std::string_view text, Match last) const {
  if (last.end == text.size()) return std::nullopt;
  const std::optional<Match> match = find(text, last.end);
  const bool made_no_progress = match && match->end == last.end;
  return made_no_progress ? find(text, utf8::next(text, last.end)) : match;
}

std::string Regex::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  partition(text,
            [&](std::string_view part, bool is_match) { result += is_match ? replacement : part; });
  return result;
}

}  // namespace lockstep::text
