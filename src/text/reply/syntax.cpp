#include "text/reply/syntax.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "text/reply/harmony.h"
#include "text/reply/python_literals.h"

namespace lockstep::text {
namespace {

constexpr std::string_view kName = CallPattern::kName;
constexpr std::string_view kArguments = CallPattern::kArguments;
constexpr std::string_view kHarmonyFinal = "<|channel|>final<|message|>";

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
          .pattern = {{kBefore}, std::move(call), between, {kAfter}}};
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
                      {"]"}}};
}

CallSyntax harmony_syntax() {
  return {
      .format = CallFormat::kHarmony,
      .names = {"openai", "gpt-oss"},
      .evidence = {kHarmonyFinal},
      .leaders = {harmony::kStart, harmony::kChannel},
      .read = read_harmony_body,
      .pattern = {.call = {harmony::kChannel, "commentary ", harmony::kRecipient, kFunctionsPrefix,
                           kName, " ", harmony::kConstrain, "json", harmony::kMessage, kArguments},
                  .is_single = true}};
}

CallSyntax qwen_xml_syntax() {
  return {.format = CallFormat::kQwenXml,
          .names = {"qwen3_coder", "qwen3_xml"},
          .evidence = {kXmlParameterOpener},
          .opener = "<tool_call>",
          .closer = "</tool_call>",
          .read = read_xml_body,
          .pattern = {.call = {"<tool_call>", "\n", kXmlFunctionOpener, kName, ">\n", kArguments,
                               kXmlFunctionCloser, "\n", "</tool_call>"},
                      .between = "\n",
                      .parameter = {.before = {kXmlParameterOpener, kName, ">\n"},
                                    .padding = "\n",
                                    .closer = kXmlParameterCloser,
                                    .after = "\n",
                                    .not_in_key = ">"},
                      .object = {kArguments, "\n"}}};
}

// GLM-4.7 has dropped the line breaks.
CallSyntax glm_syntax(CallFormat format, Texts names, std::string_view evidence,
                      std::string_view gap) {
  return {.format = format,
          .names = std::move(names),
          .evidence = {evidence},
          .opener = "<tool_call>",
          .closer = "</tool_call>",
          .read = read_glm_body,
          .pattern = {
              .call = {"<tool_call>", kName, gap, kArguments, "</tool_call>"},
              .between = gap,
              .parameter = {.before = {kGlmKeyOpener, kName, kGlmKeyCloser, gap, kGlmValueOpener},
                            .closer = kGlmValueCloser,
                            .after = gap,
                            .not_in_key = "<"},
              .object = {kArguments, gap}}};
}

CallSyntax kimi_syntax() {
  constexpr std::string_view kBefore = "<|tool_calls_section_begin|>";
  constexpr std::string_view kOpener = "<|tool_call_begin|>";
  constexpr std::string_view kCloser = "<|tool_call_end|>";
  constexpr std::string_view kAfter = "<|tool_calls_section_end|>";
  return {.format = CallFormat::kKimi,
          .names = {"kimi_k2"},
          .evidence = {kKimiArguments, "tool_declare<|im_middle|>"},
          .opener = kOpener,
          .closer = kCloser,
          .leaders = {kBefore},
          .trailers = {kAfter},
          .read = read_kimi_body,
          .pattern = {.first = {kBefore},
                      .call = {kOpener, kFunctionsPrefix, kName, ":", CallPattern::kIndex,
                               kKimiArguments, kArguments, kCloser},
                      .last = {kAfter}}};
}

CallSyntax olmo_syntax() {
  constexpr std::string_view kBefore = "<function_calls>";
  constexpr std::string_view kAfter = "</function_calls>";
  return {
      .format = CallFormat::kOlmo,
      .names = {"olmo3"},
      .evidence = {"<functions></functions>"},
      .leaders = {kBefore},
      .trailers = {kAfter},
      .is_python = true,
      .read = read_python_body,
      .pattern = {
          .first = {kBefore},
          .call = {kName, "(", kArguments, ")"},
          .between = "\n",
          .last = {kAfter},
          .parameter = {.before = {kName, "="}, .separator = ", ", .not_in_key = kNotInPythonName},
          .object = {"**", kArguments}}};
}

// The model writes "functools" under the template that vLLM suggests for it.
CallSyntax phi_syntax() {
  CallSyntax syntax =
      list_syntax(CallFormat::kPhi, "phi4_mini_json", {"<|tool_call|>", "functools["});
  syntax.evidence = {"<|/tool|>", "functools["};
  syntax.trailers.emplace_back("<|/tool_call|>");
  syntax.pattern.last.push_back(syntax.trailers.back());
  return syntax;
}

// In the order of CallFormat, in which a template's evidence is tried too.
const std::vector<CallSyntax>& call_syntaxes() {
  static const std::vector<CallSyntax> kAll = {
      harmony_syntax(),
      qwen_xml_syntax(),
      glm_syntax(CallFormat::kGlm45, {"glm45", "glm"}, "</arg_key>\n", "\n"),
      glm_syntax(CallFormat::kGlm47, {"glm47"}, kGlmKeyOpener, ""),
      {.format = CallFormat::kHermes,
       .names = {"hermes", "qwen", "qwen25", "granite4"},
       .evidence = {"</tool_call>"},
       .opener = "<tool_call>",
       .closer = "</tool_call>",
       .read = read_json_body,
       .pattern = {.call = {"<tool_call>", "\n{\"name\": \"", kName, R"(", "arguments": )",
                            kArguments, "}\n", "</tool_call>"},
                   .between = "\n"}},
      kimi_syntax(),
      olmo_syntax(),
      phi_syntax(),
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
       .pattern = {.call = {R"({"name": ")", kName, R"(", "parameters": )", kArguments, "}"},
                   .is_single = true}},
  };
  return kAll;
}

// Likewise in the order of ReasoningFormat.
const std::vector<ReasoningSyntax>& reasoning_syntaxes() {
  constexpr std::string_view kOpener = "<think>";
  constexpr std::string_view kCloser = "</think>";
  static const std::vector<ReasoningSyntax> kAll = {
      {.format = ReasoningFormat::kHarmony,
       .names = {"openai_gptoss", "gpt-oss"},
       .evidence = {kHarmonyFinal},
       .opener = "<|channel|>analysis<|message|>",
       .closer = kHarmonyFinal},
      {.format = ReasoningFormat::kGlm,
       .names = {"glm45"},
       .evidence = {"/nothink"},
       .opener = kOpener,
       .closer = kCloser,
       .is_always_closed = true},
      {.format = ReasoningFormat::kGraniteTags,
       .names = {"granite"},
       .evidence = {"<response></response>"},
       .opener = kOpener,
       .closer = kCloser,
       .answer_opener = "<response>",
       .answer_closer = "</response>"},
      {.format = ReasoningFormat::kGraniteWords,
       .names = {"granite"},
       .evidence = {"Here is my thought process:"},
       .opener = "Here is my thought process:",
       .closer = "Here is my response:"},
      {.format = ReasoningFormat::kThinkTags,
       .names = {"qwen3", "deepseek_r1", "deepseek_v3", "deepseek-r1", "deepseek-v3", "kimi_k2",
                 "olmo3"},
       // The template of Phi-4-mini-reasoning has no other sign that the model reasons.
       .evidence = {kOpener, kCloser, "Your name is Phi, an AI math expert"},
       .opener = kOpener,
       .closer = kCloser},
      {.format = ReasoningFormat::kMistral,
       .names = {"mistral"},
       .evidence = {"[THINK]", "[/THINK]"},
       .opener = "[THINK]",
       .closer = "[/THINK]"},
  };
  return kAll;
}

bool mentions_any(std::string_view chat_template, const Texts& texts) {
  return std::ranges::any_of(texts, [&](std::string_view text) {
    return chat_template.find(text) != std::string_view::npos;
  });
}

// Of the syntaxes that share a name, the template decides, or else the last is taken.
template <typename Syntax>
auto choose_format(const std::vector<Syntax>& all, std::string_view option, std::string_view parser,
                   std::string_view chat_template) {
  std::optional<decltype(Syntax::format)> named;
  std::set<std::string_view> names;
  for (const Syntax& syntax : all) {
    names.insert(syntax.names.front());
    const bool is_named = std::ranges::count(syntax.names, parser) > 0;
    if (is_named) named = syntax.format;
    if ((is_named || parser == "auto") && mentions_any(chat_template, syntax.evidence))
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
  return choose_format(call_syntaxes(), "tool_call_parser", parser, chat_template);
}

std::optional<ReasoningFormat> choose_reasoning_format(std::string_view parser,
                                                       std::string_view chat_template) {
  return choose_format(reasoning_syntaxes(), "reasoning_parser", parser, chat_template);
}

Texts markers_of(const ReplyRules& rules) {
  if (rules.is_harmony()) return {std::begin(harmony::kMarkers), std::end(harmony::kMarkers)};
  Texts markers;
  if (rules.reasoning)
    markers = {syntax_of(*rules.reasoning).opener, syntax_of(*rules.reasoning).closer};
  if (!rules.calls) return markers;
  const CallSyntax& syntax = syntax_of(*rules.calls);
  for (const Texts* texts :
       {&syntax.leaders, &syntax.trailers, &syntax.pattern.call, &syntax.pattern.parameter.before})
    markers.insert(markers.end(), texts->begin(), texts->end());
  if (syntax.pattern.parameter.has_bare_strings())
    markers.push_back(syntax.pattern.parameter.closer);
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
      } else if (piece == kArguments) {
        for (const std::string_view part : pattern.object)
          text += part == kArguments ? std::string_view(call.arguments) : part;
      } else {
        text += piece == CallPattern::kIndex ? std::to_string(&call - calls.data())
                                             : std::string(piece);
      }
    }
  }
  return text + fmt::to_string(fmt::join(pattern.last, ""));
}

}  // namespace lockstep::text
