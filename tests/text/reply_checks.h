#pragma once

#include <algorithm>
#include <functional>
#include <set>

#include "base/ascii.h"
#include "text/reply/reply_parser.h"

/// What must hold for any output. The property test and the fuzzer share it.
namespace lockstep::text {

inline constexpr CallFormat kCallFormats[] = {
    CallFormat::kHarmony,     CallFormat::kQwenXml,     CallFormat::kGlm45,
    CallFormat::kGlm47,       CallFormat::kHermes,      CallFormat::kKimi,
    CallFormat::kOlmo,        CallFormat::kPhi,         CallFormat::kDeepSeekV3,
    CallFormat::kDeepSeekV31, CallFormat::kMistralArgs, CallFormat::kMistralList,
    CallFormat::kGranite,     CallFormat::kLlama};

/// `variant` chooses where the reply starts, and whether it may have several calls.
inline ReplyRules rules_for(CallFormat format, size_t variant) {
  ReasoningFormat reasoning = ReasoningFormat::kThinkTags;
  if (format == CallFormat::kHarmony) reasoning = ReasoningFormat::kHarmony;
  if (format == CallFormat::kGranite) reasoning = ReasoningFormat::kGraniteTags;
  return {.reasoning = reasoning,
          .start = static_cast<ReplyStart>(variant % 5),
          .calls = format,
          .tools = {{"f", {{"x", {"string"}}, {"y", {"number"}}}}},
          .single_call = variant / 5 % 4 == 3};
}

inline AssistantMessage parse_in_pieces(const ReplyRules& rules, std::string_view text,
                                        const std::function<size_t()>& next_size) {
  ReplyParser parser(rules, {});
  AssistantMessage message;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, next_size());
    text.remove_prefix(piece.size());
    parser.push(piece);
    message.append(parser.take());
  }
  parser.finish("", /*has_stopped=*/true);
  message.append(parser.take());
  message.reasoning_tokens = 0;
  return message;
}

inline std::string without_spaces(std::string_view text) {
  std::string rest(text);
  std::erase_if(rest, is_space);
  return rest;
}

/// Whether the two texts are all of the output, apart from white space and the reasoning's markers.
inline bool spells_out(const AssistantMessage& message, std::string_view output) {
  const std::string reasoning = without_spaces(message.reasoning);
  const std::string content = without_spaces(message.content);
  for (const char* opener : {"", "<think>"}) {
    for (const char* closer : {"", "</think>"}) {
      if (std::string(opener).append(reasoning).append(closer) + content == without_spaces(output))
        return true;
    }
  }
  return false;
}

/// Whether it may hold markers that spells_out() does not know.
inline bool has_other_markers(const ReplyRules& rules, std::string_view output) {
  if (rules.is_harmony())
    return output.find("<|") != std::string_view::npos ||
           output.find("to=") != std::string_view::npos;
  const std::string_view tag = syntax_of(*rules.reasoning).answer_opener;
  return !tag.empty() && output.find(tag) != std::string_view::npos;
}

/// The property that does not hold, or null.
inline const char* fault_in_parsing(const ReplyRules& rules, std::string_view output,
                                    const std::function<size_t()>& next_size) {
  const AssistantMessage whole = parse_in_pieces(rules, output, [&] { return output.size(); });
  if (parse_in_pieces(rules, output, next_size) != whole) return "any pieces give the same message";
  if (whole.tool_calls.empty() && !has_other_markers(rules, output) && !spells_out(whole, output))
    return "no text is lost";
  if (rules.single_call && whole.tool_calls.size() > 1) return "there is one call at most";
  std::set<std::string> ids;
  for (const ToolCall& call : whole.tool_calls) {
    if (!Json::parse(call.arguments).is_object()) return "arguments are an object";
    if (!ids.insert(call.id).second) return "ids differ";
  }
  return nullptr;
}

}  // namespace lockstep::text
