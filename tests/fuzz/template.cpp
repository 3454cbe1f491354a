// The input has three sections: a chat template, and perhaps its messages and variables as JSON.

#include "base/error.h"
#include "fuzz/target.h"
#include "text/chat/chat_variables.h"
#include "text/chat/message_form.h"
#include "text/chat/template_probe.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/unicode/utf8.h"

namespace lockstep::fuzz {
namespace {

namespace jinja = text::jinja;

// So few that a slow input shows work that the steps fail to count.
constexpr int64_t kSteps = 20'000;

void check_rendering(std::string_view source, const jinja::Namespace& variables) {
  try {
    const std::string prompt = jinja::render(jinja::parse(source), variables, kSteps);
    require(text::utf8::is_valid(prompt), "a prompt is UTF-8");
    if (source.find_first_of("{\r") == std::string_view::npos) {
      require(source == prompt || source == prompt + '\n', "text without tags is kept");
    }
  } catch (const InvalidArgument& error) {
    require(text::utf8::is_valid(error.what()), "an error is UTF-8");
  }
}

void check_messages_stay_data(const jinja::Namespace& variables) {
  static const jinja::Block kEcho = jinja::parse("{{ messages | tojson }}");
  const std::string json = jinja::render(kEcho, variables);
  require(jinja::Value::from_json(Json::parse(json)) == variables.at("messages"),
          "tojson gives back the messages");
}

jinja::Namespace variables_of(const text::Conversation& conversation) {
  return text::chat_variables(conversation, text::WallTime::parse("2026-01-31"));
}

void check_probes(const text::Conversation& conversation) {
  for (const text::MessageForm form : text::kMessageForms) {
    const text::TemplateProbe probe(text::in_form(conversation, form));
    const auto left_out =
        probe.left_out_of(Json(probe.twin().messages).dump() + probe.twin().variables.dump());
    require(!left_out || left_out->empty(), "a prompt that holds everything leaves nothing out");
  }
}

void check_template(std::string_view input) {
  static const jinja::Namespace kPlainChat =
      variables_of(text::read_conversation({R"([{"role": "user", "content": " Hé, {{ 1 }}\n"}])"}));
  const auto [source, messages, extras] = sections<3>(input);
  if (messages.empty()) return check_rendering(source, kPlainChat);
  const auto conversation = unless_refused<InvalidArgument>(
      [&] { return text::read_conversation({std::string(messages), std::string(extras)}); });
  if (!conversation) return;
  check_probes(*conversation);
  const jinja::Namespace variables = variables_of(*conversation);
  check_messages_stay_data(variables);
  check_rendering(source, variables);
}

}  // namespace
}  // namespace lockstep::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::check_template(lockstep::fuzz::as_text(data, size));
  return 0;
}
