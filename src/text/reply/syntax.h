#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/call_bodies.h"
#include "text/reply/reply_rules.h"

/// How each family of models writes its tool calls and its reasoning.
namespace lockstep::text {

using Texts = std::vector<std::string_view>;

/// One argument, in a format that does not write them all as a JSON object.
struct ParameterPattern {
  Texts before;              ///< Its value. CallPattern::kName stands for its key.
  std::string_view padding;  ///< Between the value and the closer.
  std::string_view closer;
  std::string_view after;
  std::string_view separator;  ///< Between two of them.
  std::string_view not_in_key;

  /// Whether a string has no quotes, and runs to the closer.
  bool has_bare_strings() const { return !closer.empty(); }
};

/// Calls as the model's template writes them. A marker is a piece of its own.
struct CallPattern {
  static constexpr std::string_view kName = "$name";
  static constexpr std::string_view kArguments = "$arguments";
  static constexpr std::string_view kIndex = "$index";

  Texts first;
  Texts call;
  std::string_view between;
  Texts last;
  ParameterPattern parameter;
  Texts object = {kArguments};  ///< The arguments as a JSON object, which every format can take.
  bool is_single = false;       ///< The templates show no more than one call in a turn.
};

struct CallSyntax {
  CallFormat format;
  Texts names;     ///< vLLM's and SGLang's.
  Texts evidence;  ///< A template that holds any of these has this syntax.
  /// Without an opener, a call is a JSON object at the content's start, or after a leader or a
  /// call.
  std::string_view opener;
  std::string_view closer;  ///< Without one, a call ends where its braces close.
  Texts leaders;            ///< Markers that may announce calls.
  Texts trailers;           ///< What may follow a call, and says nothing.
  bool is_python = false;   ///< After a leader, a call is f(...) and no JSON object.
  ReadBody read;
  CallPattern pattern;
};

struct ReasoningSyntax {
  ReasoningFormat format;
  Texts names;
  Texts evidence;
  std::string_view opener;
  std::string_view closer;
  std::string_view answer_opener;  ///< These two are around the content, if it follows reasoning.
  std::string_view answer_closer;
  bool is_always_closed = false;  ///< The model writes the closer even if it does not reason.
};

const CallSyntax& syntax_of(CallFormat format);
const ReasoningSyntax& syntax_of(ReasoningFormat format);

/// `parser` is a name, "none", or "auto" to go by the template. They throw InvalidArgument for an
/// unknown name.
std::optional<CallFormat> choose_call_format(std::string_view parser,
                                             std::string_view chat_template);
std::optional<ReasoningFormat> choose_reasoning_format(std::string_view parser,
                                                       std::string_view chat_template);

/// The texts that a parser must see even where they are special tokens.
Texts markers_of(const ReplyRules& rules);

/// The text of some calls. Their ids are not written.
std::string write_calls(CallFormat format, const std::vector<ToolCall>& calls);

}  // namespace lockstep::text
