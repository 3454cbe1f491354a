#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>

#include "text/tokenizer/component.h"
#include "text/unicode/regex.h"
#include "text/unicode/unicode_versions.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

/// NFC, NFD, NFKC or NFKD.
class NormalForm {
 public:
  NormalForm(bool compose, bool compatibility)
      : options_(static_cast<utf8proc_option_t>(UTF8PROC_STABLE |
                                                (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                                (compatibility ? UTF8PROC_COMPAT : 0))),
        // ASCII can only start a composition. U+11A7 takes part in none, but utf8proc drops it
        // after a Hangul syllable.
        changeable_(fmt::format(R"([\x00-\x7F]?[^\x00-\x7F\x{{11A7}}{}]+)",
                                unicode::unnormalized_characters())) {}

  std::string operator()(std::string_view text) const {
    std::string result;
    changeable_.partition(text, [&](std::string_view part, bool is_changeable) {
      if (is_changeable) {
        append_normalized(part, result);
      } else {
        result += part;
      }
    });
    return result;
  }

 private:
  void append_normalized(std::string_view text, std::string& result) const {
    CodePoints points = decompose(text);
    sort_marks(points);
    points.resize(utf8proc_normalize_utf32(points.data(), std::ssize(points), options_));
    for (const char32_t point : points) utf8::append(result, point);
  }

  CodePoints decompose(std::string_view text) const {
    constexpr int kLongestDecomposition = 18;  // Of U+FDFA.
    CodePoints points;
    while (!text.empty()) {
      utf8proc_int32_t parts[kLongestDecomposition];
      const auto count = utf8proc_decompose_char(utf8::code_point(utf8::pop_front(text)), parts,
                                                 kLongestDecomposition, options_, nullptr);
      points.insert(points.end(), parts, parts + count);
    }
    return points;
  }

  // utf8proc's own ordering takes quadratic time on a long run of marks.
  static void sort_marks(CodePoints& points) {
    const auto rank = [](utf8proc_int32_t point) {
      return utf8proc_get_property(point)->combining_class;
    };
    for (auto first = points.begin(); first != points.end();) {
      const auto starter = std::ranges::find(first, points.end(), 0, rank);
      if (starter - first > 1) std::ranges::stable_sort(first, starter, {}, rank);
      first = starter == points.end() ? starter : starter + 1;
    }
  }

  utf8proc_option_t options_;
  Regex changeable_;
};

Normalizer::Step make_step(const Json& config) {
  const std::string& type = type_of(config);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return NormalForm(type.ends_with('C'), type.starts_with("NFK"));
  }
  if (type == "Prepend") {
    return [prefix = config.at("prepend").as_string()](std::string_view text) {
      return text.empty() ? std::string() : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    const Regex pattern = Regex::from_json(config.at("pattern"));
    return [pattern, content = config.at("content").as_string()](std::string_view text) {
      return pattern.replace(text, content);
    };
  }
  refuse_component("normalizer", config, "NFC, NFD, NFKC, NFKD, Prepend, Replace, Sequence");
}

}  // namespace

Normalizer::Normalizer(const Json& config) {
  for (const Json* step : steps_of(config, "normalizers")) steps_.push_back(make_step(*step));
}

std::string Normalizer::apply(std::string_view text) const {
  std::string result(text);
  for (const Step& step : steps_) result = step(result);
  return result;
}

}  // namespace lockstep::text
