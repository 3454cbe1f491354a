#include "engine/requests/reply_setup.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "grammar/call_grammar.h"
#include "text/reply/harmony.h"
#include "text/reply/python_literals.h"
#include "text/reply/syntax.h"

namespace lockstep::engine {
namespace {

using text::ReplyStart;

Json::Array functions_of(const text::Conversation& conversation) {
  Json::Array functions;
  const Json& tools = conversation.variables["tools"];
  if (tools.is_null()) return functions;
  for (const Json& tool : tools.as_array()) {
    if (text::function_of(tool)["name"].is_string()) functions.push_back(text::function_of(tool));
  }
  return functions;
}

void keep_required(const std::string& name, Json::Array& functions) {
  if (functions.empty())
    fail<InvalidArgument>("tool_choice asks for a call, but there are no tools");
  if (!name.empty())
    std::erase_if(functions, [&](const Json& function) { return function["name"] != Json(name); });
  if (functions.empty())
    fail<InvalidArgument>("tool_choice names {}, which is not among the tools",
                          Json(name).excerpt());
}

// The formats have no way to escape these.
void check_can_be_called(const text::CallSyntax& syntax, const Json& function) {
  const std::string& name = function["name"].as_string();
  const auto is_syntax = [&](unsigned char byte) {
    if (syntax.is_python && text::kNotInPythonName.find(byte) != std::string_view::npos)
      return true;
    return byte <= ' ' || std::string_view(R"("\<>{}[]`)").find(byte) != std::string_view::npos;
  };
  if (!name.empty() && std::ranges::none_of(name, is_syntax)) return;
  fail<InvalidArgument>("a tool's name cannot be empty or hold a space, a quote or a bracket: {}",
                        function["name"].excerpt());
}

std::string continued_text(const text::Conversation& conversation) {
  if (conversation.continued_field.empty()) return "";
  const Json& value = conversation.messages.back()[conversation.continued_field];
  if (value.is_string()) return value.as_string();
  std::string text;
  for (const Json& part : value.as_array()) {
    if (part["type"] == "text") text += part["text"].as_string();
  }
  return text;
}

ReplyStart start_of_reply(const text::ReasoningSyntax& syntax,
                          const text::Conversation& conversation, std::string_view prompt_end) {
  if (trim(prompt_end).ends_with(syntax.opener)) return ReplyStart::kReasoningOpened;
  if (prompt_end.ends_with(syntax.closer)) return ReplyStart::kReasoningClosed;
  if (trim(prompt_end).ends_with(syntax.closer)) return ReplyStart::kInContent;
  if (std::ranges::count(text::kReasoningFields, conversation.continued_field) > 0)
    return ReplyStart::kInReasoning;
  const std::string begun = continued_text(conversation);
  if (trim(begun).empty()) return ReplyStart::kMayReason;
  const bool is_open =
      trim(begun).starts_with(syntax.opener) && begun.find(syntax.closer) == std::string::npos;
  return is_open ? ReplyStart::kInReasoning : ReplyStart::kInContent;
}

void let_reasoning_come_first(text::ReplyRules& rules, StructuredOutputs& constraint) {
  if (!rules.reasoning || !constraint.is_set() || !constraint.begins_after.empty()) return;
  const text::ReasoningSyntax& syntax = text::syntax_of(*rules.reasoning);
  constraint.begins_after = syntax.closer;
  if (rules.start != ReplyStart::kMayReason) return;
  if (syntax.is_always_closed) {
    rules.start = ReplyStart::kReasoningOpened;  // So all that is free is reasoning.
  } else {
    constraint.if_opened_by = syntax.opener;
  }
}

// As at OpenAI, a schema for the answer does not keep the model from calling a tool instead.
void constrain(text::ReplyRules& rules, Json::Array functions, bool is_required,
               const text::Tokenizer& tokenizer, StructuredOutputs& constraint) {
  if (!is_required && (!rules.calls || constraint.json.empty())) functions.clear();
  for (const Json& function : functions)
    check_can_be_called(text::syntax_of(*rules.calls), function);
  const bool needs_headers =
      rules.is_harmony() && constraint.is_set() && constraint.begins_after.empty();
  if (!functions.empty() || needs_headers) {
    const auto write = rules.is_harmony() ? grammar::harmony_grammar : grammar::call_grammar;
    constraint = {.grammar = write(rules, functions, is_required ? StructuredOutputs() : constraint,
                                   tokenizer),
                  .begins_after = constraint.begins_after,
                  .if_opened_by = constraint.if_opened_by};
  }
  if (!rules.is_harmony()) let_reasoning_come_first(rules, constraint);
}

}  // namespace

ReplySetup::ReplySetup(const EngineOptions& options)
    : call_parser_(options.tool_call_parser),
      reasoning_parser_(options.reasoning_parser),
      allows_auto_(options.enable_auto_tool_choice) {}

// Any model can be held to bare JSON, whatever it was trained on.
std::optional<text::CallFormat> ReplySetup::call_format(ToolChoice choice, bool is_harmony,
                                                        std::string_view chat_template) const {
  if (choice != ToolChoice::kRequired && (choice != ToolChoice::kAuto || !allows_auto_))
    return std::nullopt;
  const auto format = text::choose_call_format(call_parser_, chat_template);
  if (format && (format == text::CallFormat::kHarmony) != is_harmony) {
    fail<InvalidArgument>(
        "the tool_call_parser openai and the reasoning_parser openai_gptoss read one format, so "
        "a chat with tools needs both or neither");
  }
  if (format || choice != ToolChoice::kRequired) return format;
  return is_harmony ? text::CallFormat::kHarmony : text::CallFormat::kLlama;
}

std::optional<text::ReplyRules> ReplySetup::prepare(
    const Chat& chat, const text::Conversation& conversation, std::string_view chat_template,
    std::string_view prompt_end, const text::Tokenizer& tokenizer, SamplingParams& params) const {
  text::ReplyRules rules;
  if (const auto format = text::choose_reasoning_format(reasoning_parser_, chat_template)) {
    rules.start = start_of_reply(text::syntax_of(*format), conversation, prompt_end);
    if (rules.start < ReplyStart::kReasoningClosed || format == text::ReasoningFormat::kHarmony)
      rules.reasoning = format;
  }

  Json::Array functions = functions_of(conversation);
  const bool is_required = chat.tool_choice == ToolChoice::kRequired;
  if (!is_required && !chat.required_tool.empty())
    fail<InvalidArgument>("required_tool needs ToolChoice::kRequired");
  if (is_required) keep_required(chat.required_tool, functions);
  if (!functions.empty())
    rules.calls = call_format(chat.tool_choice, rules.is_harmony(), chat_template);
  if (rules.calls)
    std::ranges::transform(functions, std::back_inserter(rules.tools), text::signature_of);
  rules.single_call = !chat.parallel_tool_calls || !chat.required_tool.empty();

  constrain(rules, std::move(functions), is_required, tokenizer, params.structured_outputs);
  if (rules.is_harmony() && !params.ignore_eos) {
    if (const auto call = text::harmony::call_token(tokenizer))
      params.stop_token_ids.push_back(*call);
  }
  const bool has_markers =
      rules.reasoning || rules.calls || rules.start == ReplyStart::kReasoningClosed;
  return has_markers ? std::optional(std::move(rules)) : std::nullopt;
}

}  // namespace lockstep::engine
