#include "text/tokenizer/pre_tokenizer.h"

#include <ranges>
#include <string>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/component.h"
#include "text/unicode/regex.h"
#include "text/unicode/unicode_versions.h"

namespace lockstep::text {
namespace {

using Sink = PreTokenizer::Sink;

// Each step is a frame on the stack.
constexpr size_t kMaxSteps = 64;

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior behavior_of(const Json& name) {
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  fail<InvalidArgument>("the split behavior {} is not supported", name.excerpt());
}

struct Split {
  void operator()(Piece piece, const Sink& sink) const {
    std::string_view word = piece.text.substr(0, 0);
    bool last_was_delimiter = false;
    const auto emit = [&] {
      if (behavior == Behavior::kRemoved && last_was_delimiter) return;
      sink({word, piece.starts_input && word.data() == piece.text.data()});
    };
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (joins(last_was_delimiter, is_delimiter)) {
        word = {word.data(), word.size() + part.size()};
      } else {
        emit();
        word = part;
      }
      last_was_delimiter = is_delimiter;
    });
    emit();
  }

  bool joins(bool left_is_delimiter, bool right_is_delimiter) const {
    switch (behavior) {
      case Behavior::kMergedWithPrevious: return !left_is_delimiter && right_is_delimiter;
      case Behavior::kMergedWithNext: return left_is_delimiter && !right_is_delimiter;
      case Behavior::kContiguous: return left_is_delimiter == right_is_delimiter;
      default: return false;
    }
  }

  Regex pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;
};

Split split_digits(const Json& config) {
  const std::string pattern = fmt::format(R"([\p{{N}}{}])", unicode::kNewestDigits);
  return {Regex::from_oniguruma(pattern),
          flag_of(config, "individual_digits") ? Behavior::kIsolated : Behavior::kContiguous};
}

void add_prefix_space(Piece piece, const Sink& sink) {
  if (piece.text.starts_with(' ')) return sink(piece);
  sink({" " + std::string(piece.text), piece.starts_input});
}

void spell_bytes(Piece piece, const Sink& sink) {
  sink({byte_level::spell(piece.text), piece.starts_input});
}

/// SentencePiece's visible space.
struct Metaspace {
  void operator()(Piece piece, const Sink& sink) const {
    std::string text = space.replace(piece.text, marker);
    const bool prepend =
        scheme == PrependScheme::kAlways || (scheme == PrependScheme::kFirst && piece.starts_input);
    if (prepend && !text.starts_with(marker)) text.insert(0, marker);
    sink({text, piece.starts_input});
  }

  std::string marker;
  PrependScheme scheme;
  Regex space = Regex::literal(" ");
};

}  // namespace

PreTokenizer::PreTokenizer(const Json& config) {
  for (const Json* step : steps_of(config, "pretokenizers")) {
    add(*step);
    if (steps_.size() > kMaxSteps) {
      fail<InvalidArgument>("the pre-tokenizer has more than the limit of {} steps", kMaxSteps);
    }
  }
}

void PreTokenizer::add(const Json& config) {
  const std::string& type = type_of(config);
  if (type == "Split") {
    steps_.emplace_back(Split{Regex::from_json(config.at("pattern")),
                              behavior_of(config.at("behavior")), flag_of(config, "invert")});
  } else if (type == "Digits") {
    steps_.emplace_back(split_digits(config));
  } else if (type == "ByteLevel") {
    if (flag_of(config, "add_prefix_space", true)) steps_.emplace_back(add_prefix_space);
    if (flag_of(config, "use_regex", true)) {
      steps_.emplace_back(Split{Regex::from_oniguruma(kGpt2Pattern)});
    }
    steps_.emplace_back(spell_bytes);
  } else if (type == "Metaspace") {
    const std::string& marker = config.at("replacement").as_string();
    steps_.emplace_back(Metaspace{marker, prepend_scheme_of(config)});
    if (flag_of(config, "split", true)) {
      steps_.emplace_back(Split{Regex::literal(marker), Behavior::kMergedWithNext});
    }
  } else {
    refuse_component("pre-tokenizer", config, "ByteLevel, Digits, Metaspace, Split, Sequence");
  }
}

Sink PreTokenizer::into(Sink words) const {
  Sink sink = [next = std::move(words)](Piece piece) {
    if (!piece.text.empty()) next(piece);
  };
  for (const Step& step : steps_ | std::views::reverse) {
    sink = [&step, next = std::move(sink)](Piece piece) {
      if (!piece.text.empty()) step(piece, next);
    };
  }
  return sink;
}

}  // namespace lockstep::text
