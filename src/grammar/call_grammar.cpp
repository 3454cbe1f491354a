#include "grammar/call_grammar.h"

#include <fmt/ranges.h>

#include "grammar/call_arguments.h"
#include "grammar/source.h"
#include "text/reply/harmony.h"

namespace lockstep::grammar {
namespace {

std::string calls_expression(const text::ReplyRules& rules, const Json::Array& functions,
                             LarkWriter& writer) {
  const text::CallPattern& pattern = text::syntax_of(*rules.calls).pattern;
  CallArguments arguments(pattern, writer);
  std::vector<std::string> choices;
  choices.reserve(functions.size());
  for (const Json& function : functions)
    choices.push_back(
        writer.sequence(pattern.call, function["name"].as_string(), arguments.of(function)));

  const std::string call = writer.define(fmt::to_string(fmt::join(choices, "\n  | ")));
  std::string expression = writer.sequence(pattern.first) + call;
  if (!rules.single_call && !pattern.is_single)
    expression += fmt::format(" ({} {})*", writer.sequence({pattern.between}), call);
  return expression + " " + writer.sequence(pattern.last);
}

/// What harmony has from the prompt's end to the channel of the message that is constrained.
std::string harmony_lead(text::ReplyStart start, LarkWriter& writer) {
  namespace harmony = text::harmony;
  const std::string next = writer.sequence({harmony::kStart, "assistant"});
  if (start >= text::ReplyStart::kReasoningClosed) return writer.sequence({harmony::kEnd}) + next;
  std::string rest = writer.text_until(harmony::kEnd, harmony::kMarkers) + " " + next;
  if (start != text::ReplyStart::kMayReason) return rest;
  return fmt::format("({} {})?",
                     writer.sequence({harmony::kChannel, "analysis", harmony::kMessage}), rest);
}

}  // namespace

std::string call_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                         const StructuredOutputs& answer, const text::Tokenizer& tokenizer) {
  LarkWriter writer(tokenizer);
  std::string start = calls_expression(rules, functions, writer);
  if (answer.is_set()) start += " | " + lark_expression(answer);
  const bool follows_marker = rules.reasoning || rules.start == text::ReplyStart::kReasoningClosed;
  return writer.grammar(fmt::format("{}({})", follows_marker ? R"(/\n{1,2}/? )" : "", start));
}

std::string harmony_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                            const StructuredOutputs& answer, const text::Tokenizer& tokenizer) {
  LarkWriter writer(tokenizer);
  const std::string lead = writer.define(harmony_lead(rules.start, writer));
  std::vector<std::string> choices;
  if (!functions.empty())
    choices.push_back(lead + " " + calls_expression(rules, functions, writer));
  if (answer.is_set()) {
    const std::string header =
        writer.sequence({text::harmony::kChannel, "final", text::harmony::kMessage});
    const bool is_open = rules.start >= text::ReplyStart::kReasoningClosed;
    choices.push_back((is_open ? "" : lead + " " + header) +
                      writer.define(lark_expression(answer)));
  }
  return writer.grammar(fmt::to_string(fmt::join(choices, " | ")));
}

}  // namespace lockstep::grammar
