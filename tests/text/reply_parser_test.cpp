// Properties of any output. test_replies.py compares the formats with their templates.

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "text/mutate.h"
#include "text/reply_checks.h"

namespace lockstep::text {
namespace {

CallFormat any_format() { return kCallFormats[draw_below(std::size(kCallFormats))]; }

std::vector<ToolCall> some_calls(size_t count) {
  const std::vector<std::string> arguments = {"{}", R"({"x": "a } \" </tool_call>", "y": [{}]})"};
  std::vector<ToolCall> calls(count);
  for (ToolCall& call : calls) call = {.name = "f", .arguments = arguments[draw_below(2)]};
  return calls;
}

size_t small_size() { return 1 + draw_below(6); }

RC_GTEST_PROP(ReplyParser, FindsWrittenCallsInAnyPieces, ()) {
  const CallFormat format = any_format();
  const std::vector<ToolCall> calls = some_calls(1 + draw_below(3));
  const std::string output =
      (format == CallFormat::kHarmony
           ? "<|channel|>analysis<|message|>Why <tool_call>?<|end|><|start|>assistant"
           : "<think>\nWhy <tool_call>?\n</think>\n\n") +
      write_calls(format, calls);
  AssistantMessage message = parse_in_pieces(rules_for(format, 0), output, small_size);
  for (ToolCall& call : message.tool_calls) call.id.clear();
  RC_ASSERT(message == (AssistantMessage{"Why <tool_call>?", "", calls}));
}

RC_GTEST_PROP(ReplyParser, TakesAnyOutput, ()) {
  for (const CallFormat format : kCallFormats) {
    const ReplyRules rules = rules_for(format, draw_below(20));
    std::vector<std::string> words = {
        "\"", "\\", "{", "}", "[",  "\n",         " ",          "<parameter=x>",
        "<",  "'",  "(", ")", "x=", "<response>", "</response>"};
    for (const std::string_view marker : markers_of(rules)) words.emplace_back(marker);
    std::string output = draw_below(2) == 0 ? " <think>a</think> b " : "";
    output += write_calls(format, some_calls(1 + draw_below(2)));
    output = mutate(output, words);
    output.resize(output.size() - (draw_below(3) == 0 ? draw_below(output.size()) : 0));
    if (const char* fault = fault_in_parsing(rules, output, small_size))
      RC_FAIL(std::string(fault).append(": ").append(output));
  }
}

TEST(Syntax, TablesAreInTheOrderOfTheirFormats) {
  for (const CallFormat format : kCallFormats) EXPECT_EQ(syntax_of(format).format, format);
  for (int index = 0; index <= static_cast<int>(ReasoningFormat::kMistral); ++index) {
    const auto format = static_cast<ReasoningFormat>(index);
    EXPECT_EQ(syntax_of(format).format, format);
  }
}

TEST(ReplyParser, HoldsBackOnlyWhatMayBeAMarker) {
  const ReplyRules rules = rules_for(CallFormat::kHermes, 0);
  ReplyParser parser(rules, {});
  const auto content_after = [&](std::string_view text) {
    parser.push(text);
    return parser.take().content;
  };
  EXPECT_EQ(content_after("a <tool"), "a");
  EXPECT_EQ(content_after("s> b"), " <tools> b");
  parser.push(R"(<tool_call>{"name": "f"}</tool_call>)");
  EXPECT_THAT(parser.take().tool_calls, testing::SizeIs(1));
}

}  // namespace
}  // namespace lockstep::text
