#include "text/reply/syntax.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"

namespace lockstep::text {
namespace {

constexpr std::string_view kName = CallPattern::kName;
constexpr std::string_view kArguments = CallPattern::kArguments;

CallSyntax deepseek_syntax(CallFormat format, Texts names, Texts evidence, const Texts& body,
                           std::string_view between) {
  constexpr std::string_view kBefore = "<｜tool▁calls▁begin｜>";
  constexpr std::string_view kOpener = "<｜tool▁call▁begin｜>";
  constexpr std::string_view kCloser = "<｜tool▁call▁end｜>";
  constexpr std::string_view kAfter = "<｜tool▁calls▁end｜>";
  Texts call = {kOpener};
  call.insert(call.end(), body.begin(), body.end());
  call.push_back(kCloser);
  return {.format = format,
          .names = std::move(names),
          .evidence = std::move(evidence),
          .opener = kOpener,
          .closer = kCloser,
          .leaders = {kBefore},
          .trailers = {kAfter},
          .read = read_deepseek_body,
          .pattern = {{kBefore}, std::move(call), between, kAfter}};
}

CallSyntax list_syntax(CallFormat format, std::string_view name, Texts leaders) {
  const std::string_view marker = leaders.front();
  return {.format = format,
          .names = {name},
          .evidence = {marker},
          .leaders = std::move(leaders),
          .trailers = {",", "]"},
          .read = read_json_body,
          .pattern = {{marker, "["},
                      {R"({"name": ")", kName, R"(", "arguments": )", kArguments, "}"},
                      ", ",
                      "]"}};
}

// In the order of CallFormat, in which a template's evidence is tried too.
const std::vector<CallSyntax>& call_syntaxes() {
  static const std::vector<CallSyntax> kAll = {
      {.format = CallFormat::kQwenXml,
       .names = {"qwen3_coder", "qwen3_xml"},
       .evidence = {kXmlParameterOpener},
       .opener = "<tool_call>",
       .closer = "</tool_call>",
       .read = read_xml_body,
       .pattern = {.call = {"<tool_call>", "\n", kXmlFunctionOpener, kName, ">\n", kArguments,
                            kXmlFunctionCloser, "\n", "</tool_call>"},
                   .between = "\n"}},
      {.format = CallFormat::kHermes,
       .names = {"hermes", "qwen", "qwen25"},
       .evidence = {"</tool_call>"},
       .opener = "<tool_call>",
       .closer = "</tool_call>",
       .read = read_json_body,
       .pattern = {.call = {"<tool_call>", "\n{\"name\": \"", kName, R"(", "arguments": )",
                            kArguments, "}\n", "</tool_call>"},
                   .between = "\n"}},
      deepseek_syntax(CallFormat::kDeepSeekV3, {"deepseek_v3", "deepseekv3"},
                      {"'```json'", "<｜tool▁call▁begin｜>function", "```<｜tool▁call▁end｜>"},
                      {"function", kDeepSeekSeparator, kName, "\n```json\n", kArguments, "\n```"},
                      "\n"),
      deepseek_syntax(CallFormat::kDeepSeekV31, {"deepseek_v31", "deepseekv31"},
                      {kDeepSeekSeparator}, {kName, kDeepSeekSeparator, kArguments}, ""),
      {.format = CallFormat::kMistralArgs,
       .names = {"mistral"},
       .evidence = {kMistralArguments},
       .opener = "[TOOL_CALLS]",
       .read = read_mistral_body,
       .pattern = {.call = {"[TOOL_CALLS]", kName, kMistralArguments, kArguments}}},
      list_syntax(CallFormat::kMistralList, "mistral", {"[TOOL_CALLS]"}),
      list_syntax(CallFormat::kGranite, "granite", {"<|tool_call|>", "<tool_call>"}),
      {.format = CallFormat::kLlama,
       .names = {"llama3_json", "llama3"},
       .evidence = {R"("parameters": dictionary of argument name)", "<|python_tag|>"},
       .leaders = {"<|python_tag|>"},
       .trailers = {";"},
       .read = read_json_body,
       .pattern = {.call = {R"({"name": ")", kName, R"(", "parameters": )", kArguments, "}"}}},
  };
  return kAll;
}

const std::vector<ReasoningSyntax>& reasoning_syntaxes() {
  static const std::vector<ReasoningSyntax> kAll = {
      {ReasoningFormat::kThinkTags,
       {"qwen3", "deepseek_r1", "deepseek_v3", "deepseek-r1", "deepseek-v3"},
       "<think>",
       "</think>"},
      {ReasoningFormat::kMistral, {"mistral"}, "[THINK]", "[/THINK]"},
  };
  return kAll;
}

bool mentions_any(std::string_view chat_template, const Texts& texts) {
  return std::ranges::any_of(texts, [&](std::string_view text) {
    return chat_template.find(text) != std::string_view::npos;
  });
}

// Of the syntaxes that share a name, the template decides, or else the last is taken.
template <typename Syntax, typename Evidence>
auto choose_format(const std::vector<Syntax>& all, std::string_view option, std::string_view parser,
                   std::string_view chat_template, const Evidence& evidence_of) {
  std::optional<decltype(Syntax::format)> named;
  std::set<std::string_view> names;
  for (const Syntax& syntax : all) {
    names.insert(syntax.names.front());
    const bool is_named = std::ranges::count(syntax.names, parser) > 0;
    if (is_named) named = syntax.format;
    if ((is_named || parser == "auto") && mentions_any(chat_template, evidence_of(syntax)))
      return std::optional(syntax.format);
  }
  if (named || parser == "auto" || parser == "none") return named;
  fail<InvalidArgument>("{} is {}; it must be auto, none or one of {}", option,
                        Json(parser).excerpt(), fmt::join(names, ", "));
}

}  // namespace

const CallSyntax& syntax_of(CallFormat format) {
  return call_syntaxes().at(static_cast<size_t>(format));
}

const ReasoningSyntax& syntax_of(ReasoningFormat format) {
  return reasoning_syntaxes().at(static_cast<size_t>(format));
}

std::optional<CallFormat> choose_call_format(std::string_view parser,
                                             std::string_view chat_template) {
  return choose_format(call_syntaxes(), "tool_call_parser", parser, chat_template,
                       [](const CallSyntax& syntax) { return syntax.evidence; });
}

std::optional<ReasoningFormat> choose_reasoning_format(std::string_view parser,
                                                       std::string_view chat_template) {
  return choose_format(
      reasoning_syntaxes(), "reasoning_parser", parser, chat_template,
      [](const ReasoningSyntax& syntax) { return Texts{syntax.opener, syntax.closer}; });
}

Texts markers_of(const ReplyRules& rules) {
  Texts markers;
  if (rules.reasoning)
    markers = {syntax_of(*rules.reasoning).opener, syntax_of(*rules.reasoning).closer};
  if (!rules.calls) return markers;
  const CallSyntax& syntax = syntax_of(*rules.calls);
  for (const Texts* texts : {&syntax.leaders, &syntax.trailers, &syntax.pattern.call})
    markers.insert(markers.end(), texts->begin(), texts->end());
  if (rules.calls == CallFormat::kMistralArgs) markers.push_back(kMistralCallId);
  return markers;
}

std::string write_calls(CallFormat format, const std::vector<ToolCall>& calls) {
  const CallPattern& pattern = syntax_of(format).pattern;
  std::string text = fmt::to_string(fmt::join(pattern.first, ""));
  for (const ToolCall& call : calls) {
    if (&call != calls.data()) text += pattern.between;
    for (const std::string_view piece : pattern.call) {
      if (piece == kName) {
        text += call.name;
      } else {
        text += piece == kArguments ? std::string_view(call.arguments) : piece;
      }
    }
  }
  return text.append(pattern.last);
}

}  // namespace lockstep::text
