// What has no reference: errors and limits. test_chat_template.py has the rest.

#include "text/chat/chat_template.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <array>

#include "support/expect_error.h"
#include "support/temp_dir.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/mutate.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

using Case = std::array<std::string, 2>;  // An input, and a part of the error that it gives.

constexpr const char* kHello = R"([{"role": "user", "content": "{{ 6 * 7 }}"}])";

ChatTemplate load_template(std::string_view text, const std::string& file = "chat_template.jinja") {
  const TempDir folder;
  folder.write(file, text);
  return ChatTemplate::load(folder.path());
}

std::string render(const ChatTemplate& chat_template, const Chat& chat) {
  return chat_template.render(read_conversation(chat), WallTime::parse("2024-02-29T23:05:00"));
}

std::string run(std::string_view source, int64_t max_steps = jinja::kMaxSteps) {
  return jinja::render(jinja::parse(source), {}, max_steps);
}

std::string times(int count, std::string_view text) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(ChatTemplate, NeverEvaluatesContent) {
  EXPECT_EQ(render(load_template("{{ messages[0].content }}"), {kHello}), "{{ 6 * 7 }}");
}

TEST(ChatTemplate, ChangesTheValueOfNoNumber) {
  const std::string numbers = "[18446744073709551617, 0.123456789012345678901, 1e999";
  const auto print = [&](std::string_view source) {
    return render(load_template(source),
                  {R"([{"role": "assistant"}])", R"({"x": )" + numbers + ", 1.50, NaN]}"});
  };
  EXPECT_EQ(print("{{ x }}"), numbers + ", 1.5, nan]");
  EXPECT_EQ(print("{{ x | tojson }}"), numbers + ", 1.5, NaN]");
  EXPECT_EQ(print("{{ x[0] is integer }} {{ x[0] == 1 }} {{ x[1] < 1 }}"), "True False True");
  EXPECT_ERROR(print("{{ x[0] + 1 }}"), InvalidArgument, "more than 64 bits");
}

TEST(ChatTemplate, ReadsAProcessorsFile) {
  const ChatTemplate chat =
      load_template(R"({"chat_template": "a{{ messages[0].content }}"})", "chat_template.json");
  EXPECT_EQ(render(chat, {kHello}), "a{{ 6 * 7 }}");
}

TEST(ChatTemplate, PrintsTheTimeThatItIsGiven) {
  const ChatTemplate chat = load_template("{{ strftime_now('%a %d %b %Y, %H:%M, day %j%z%Z') }}");
  EXPECT_EQ(render(chat, {R"([{"role": "assistant"}])"}), "Thu 29 Feb 2024, 23:05, day 060");
  EXPECT_EQ(WallTime::parse("2026-01-31").to_string(), "2026-01-31T00:00:00");
  for (const char* bad : {"", "2026-02-30", "2026-01-31T24:00:00", "2026-01-31T09:30:00Z", "now"}) {
    EXPECT_ERROR(WallTime::parse(bad), InvalidArgument, "is not a time such as");
  }
}

TEST(ChatTemplate, TakesAnotherAsATextOrAFile) {
  const TempDir folder;
  folder.write("own.jinja", "<{{ messages[0].content }}>");
  folder.write("notes.txt", "Hello");
  const ChatTemplate none = ChatTemplate::load(folder.path());
  EXPECT_EQ(render(none.replaced_by(folder.path() / "own.jinja"), {kHello}), "<{{ 6 * 7 }}>");
  EXPECT_EQ(render(none.replaced_by("{{ messages[0].content }}!"), {kHello}), "{{ 6 * 7 }}!");
  EXPECT_ERROR(none.replaced_by("chatml"), InvalidArgument, "neither a file nor a Jinja template");
  EXPECT_ERROR(none.replaced_by(folder.path() / "notes.txt"), InvalidArgument, "holds no Jinja");
  EXPECT_ERROR(none.replaced_by("{% if %}"), InvalidArgument, "chat_template: line 1");
}

TEST(Conversation, HasItsImagesInTheOrderOfItsParts) {
  const Conversation read = read_conversation({R"([{"role": "user", "content": [
      "x", {"type": "input_text", "text": "x"}, {"type": "text", "text": "x", "image": null},
      {"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, {"type": "image"},
      {"type": "image", "path": "c", "text": null}, {"type": "input_image", "image_url": "d"},
      {"type": "image", "image": {"bytes": "e", "path": "gone.png"}}]}])"});
  EXPECT_THAT(read.images, testing::ElementsAre("a", std::nullopt, "c", "d", "e"));
  Json::Array parts(3, text_part("x"));
  parts.resize(8, Json::Object{{"type", "image"}});
  EXPECT_EQ(read.messages[0]["content"], Json(parts));
}

TEST(ChatTemplate, FailsOnlyWhenAskedToRender) {
  const ChatTemplate missing = load_template("{}", "tokenizer_config.json");
  EXPECT_ERROR(render(missing, {kHello}), InvalidArgument, "the model has no chat template");
  const ChatTemplate damaged = load_template("{", "tokenizer_config.json");
  EXPECT_ERROR(render(damaged, {kHello}), InvalidArgument, "tokenizer_config.json: invalid JSON");
  const ChatTemplate broken = load_template("\n{% if %}");
  EXPECT_ERROR(render(broken, {kHello}), InvalidArgument, "line 2: expected an expression");
  const ChatTemplate strict = load_template("{{ raise_exception('No ' ~ messages[0].role) }}");
  EXPECT_ERROR(render(strict, {kHello}), InvalidArgument, "refuses these messages: No user");
}

TEST(ChatTemplate, NamesWhatIsWrongWithARequest) {
  const ChatTemplate chat = load_template("");
  const Case messages[] = {
      {"[", "messages: invalid JSON"},
      {R"("Hi")", "messages must be a list"},
      {"[]", "at least one message"},
      {R"(["Hi"])", "messages[0] must be an object"},
      {R"([{"role": "assistant"}, {"content": "Hi"}])", "messages[1] has no role"},
      {R"([{"role": 1}])", "messages[0].role must be a string, not 1"},
      {R"([{"role": "user", "text": "Hi"}])", "messages[0] has no content"},
      {R"([{"role": "user", "content": 3}])", "content must be a string or a list of parts"},
      {R"([{"role": "user", "content": [7]}])", "content[0] is 7, but a message's parts must be"},
      {R"([{"role": "user", "content": [{"type": "text"}]}])", "must be text or images"},
      {R"([{"role": "user", "content": [{"type": "video", "path": "a"}]}])", "text or images"},
      {R"([{"role": "user", "content": [{"type": "image_url"}]}])", "content[0] names no image"},
      {R"([{"role": "user", "content": [{"image_url": {"uri": "a"}}]}])", "must be a string or"},
      {R"([{"role": "user", "content": "", "images": ["a"]}])", "images is not supported"},
      {R"([{"role": "user", "content": [)" + times(32767, R"("a", )") + R"("a"]}])",
       "limit is 32768"},
      {R"([{"role": "assistant", "function_call": {}}])", "function_call is not supported"},
      {R"([{"role": "assistant", "tool_calls": [{}]}])", "tool_calls[0] names no function"},
  };
  for (const Case& bad : messages) EXPECT_ERROR(render(chat, {bad[0]}), InvalidArgument, bad[1]);
  const Case variables[] = {
      {"[]", "variables must be an object"},
      {R"({"tools": {}})", "tools must be a list of objects"},
      {R"({"messages": []})", "messages is not supported as a template variable"},
      {R"({"continue_final_message": true})", "continue_final_message is not supported"},
  };
  for (const Case& bad : variables) {
    EXPECT_ERROR(render(chat, {kHello, bad[0]}), InvalidArgument, bad[1]);
  }
}

TEST(Jinja, NamesWhatIsUnsupported) {
  const Case cases[] = {
      {"\n\n{% include 'x' %}", "line 3: the tag 'include' is misplaced or not supported"},
      {"\n{{ 'a' | wordwrap }}", "line 2: the filter 'wordwrap' is not supported"},
      {"{{ 'a' is escaped }}", "the test 'escaped' is not supported"},
      {"{{ 'a'.zfill(3) }}", "a supported function or method, not 'zfill'"},
      {"{{ '7' | int(base=8) }}", "the argument 'base' is not supported"},
      {"{{ '%x' % 1 }}", "the format %x is not supported"},
      {"{% for x in [] recursive %}{% endfor %}", "recursive loops are not supported"},
      {"{% for x in [] %}{% macro f() %}{% endmacro %}{% endfor %}", "a macro inside a loop"},
      {"{{ 2 ** 64 }}", "integers beyond 64 bits"},
      {"\xFF", "the template is not valid UTF-8"},
  };
  for (const Case& bad : cases) EXPECT_ERROR(run(bad[0]), InvalidArgument, bad[1]);
}

TEST(Jinja, BoundsNesting) {
  const std::string sources[] = {
      "{{ " + times(10000, "(") + times(10000, ")") + " }}",
      "{{ " + times(10000, "- ") + "1 }}",
      "{{ " + times(10000, "not ") + "1 }}",
      "{{ 1" + times(10000, " + 1") + " }}",
      "{% for " + times(10000, "(") + times(10000, ")") + " %}",
      times(10000, "{% if x %}"),
      "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
      "{% macro f(x=f()) %}{% endmacro %}{{ f() }}",
      "{% set n = namespace() %}{% for i in range(999) %}{% set n.x = [n.x] %}{% endfor %}",
      "{% set n = namespace() %}{% for i in range(999) %}{% set n.x = [n.x].copy %}{% endfor %}",
  };
  for (const std::string& source : sources) EXPECT_ERROR(run(source), InvalidArgument, "levels");
  EXPECT_ERROR(run("{{ 'a' | map(*['map'] * 99999) }}"), InvalidArgument, "256 arguments");
}

TEST(Jinja, BoundsSize) {
  const char* sources[] = {
      "{{ 'ab' * 9000000000000000000 }}",
      "{{ [1] | tojson(indent=10 ** 12) }}",
      "{{ ('a' * 9999).replace('a', 'b' * 9999) }}",
      "{% set x = 'a' * 999999 %}{% for i in range(99) %}{{ x }}{% endfor %}",
      "{% set n = namespace() %}{% for i in range(99) %}{% set n.x = [n.x, n.x] %}{% endfor %}",
  };
  for (const char* source : sources) EXPECT_ERROR(run(source), InvalidArgument, "64 MiB");
}

TEST(Jinja, BoundsSteps) {
  const char* sources[] = {
      "{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}",
      "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
      "{% set x = 'a' * 99999 %}{% for i in range(999) %}{{ 'b' in x }}{% endfor %}",
      "{{ range(9999) | select('in', range(9999)) | list }}",
  };
  for (const char* source : sources) {
    EXPECT_ERROR(run(source, 100000), InvalidArgument, "the limit of 100000 steps");
  }
}

constexpr std::string_view kBusyTemplate = R"({#- note #}
{%- macro show(x, end='\u00e9\n') %}{{ x | tojson(indent=1) ~ end }}{% endmacro %}
{% set ns = namespace(all=[], n=-1.5e1) %}{% raw %}{{{% endraw %}
{% for k, v in {'a': [1, 2], 'b': 'x y é'}.items() if v is not none %}
  {% if v is string and 'x' in v %}{{ v.split(' ')[-1][::-1].strip('é') | indent(2) }}
  {% elif loop.first %}{% set ns.all = ns.all + v * 2 %}{% continue %}{% else %}?{% endif %}
{% endfor %}{% set text | trim %} {{ show(ns.all[1:3]) }} {% endset %}
{{ text.rsplit('1', 1), '{}'.format(7 // 2 % 3), '%s' % ns.n, ns.all | map('int') | sort | join }})";

RC_GTEST_PROP(Jinja, RendersOrRefusesWhateverTheSource, ()) {
  RC_ASSERT(run(kBusyTemplate).ends_with("'0', '-15.0', '1122')"));
  const std::vector<std::string> words = {"",  " ", "{{", "}}", "{%", "%}",   "-",  "(",  ")", "[",
                                          "]", "'", "\\", "é",  ",",  "none", "ns", "99", "0", "."};
  for (int attempt = 0; attempt < 30; ++attempt) {
    const std::string source = mutate(std::string(kBusyTemplate), words);
    try {
      RC_ASSERT(utf8::is_valid(run(source, 100000)));
    } catch (const InvalidArgument& error) {
      RC_ASSERT(utf8::is_valid(error.what()));
    }
  }
}

}  // namespace
}  // namespace lockstep::text
