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

/// Calls as the model's template writes them. A marker is a piece of its own.
struct CallPattern {
  static constexpr std::string_view kName = "$name";
  static constexpr std::string_view kArguments = "$arguments";

  Texts first;
  Texts call;
  std::string_view between;
  std::string_view last;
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
  ReadBody read;
  CallPattern pattern;
};

struct ReasoningSyntax {
  ReasoningFormat format;
  Texts names;
  std::string_view opener;
  std::string_view closer;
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
