#include "text/chat/chat_variables.h"

#include "text/jinja/arguments.h"

namespace lockstep::text {
namespace {

jinja::Value strftime_at(const WallTime& time) {
  return jinja::Value::function([time](const jinja::Arguments& arguments) -> jinja::Value {
    const auto [format] = arguments.bind({{"format"}});
    jinja::require_within_size_limit(WallTime::kMaxGrowth * format.as_string().size());
    return time.strftime(format.as_string());
  });
}

}  // namespace

jinja::Namespace chat_variables(const Conversation& conversation, const WallTime& time) {
  jinja::List messages;
  for (const Json& message : conversation.messages) {
    messages.push_back(jinja::Value::from_json(message));
  }
  jinja::Namespace variables = {{"messages", std::move(messages)},
                                {"add_generation_prompt", conversation.add_generation_prompt},
                                {"tools", {}},
                                {"documents", {}},
                                {"strftime_now", strftime_at(time)}};
  for (const auto& [name, value] : conversation.variables.as_object()) {
    variables[name] = jinja::Value::from_json(value);
  }
  return variables;
}

}  // namespace lockstep::text
