#include "text/chat/chat_template.h"

#include <map>
#include <optional>

#include "base/error.h"
#include "base/os/file.h"
#include "text/chat/adaptation.h"
#include "text/chat/chat_variables.h"
#include "text/chat/continuation.h"
#include "text/chat/message_form.h"
#include "text/chat/template_probe.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"
#include "text/tokenizer/tokenizer_config.h"

namespace lockstep::text {
namespace {

constexpr std::string_view kHowToGiveOne = "with --chat-template, or chat_template in Python";

/// Templates by name. Only "default" and "tool_use" are ever chosen.
using Sources = std::map<std::string, std::string>;

/// A string, or a list of {"name": ..., "template": ...}.
Sources sources_in(const Json& field) {
  if (field.is_null()) return {};
  if (field.is_string()) return {{"default", field.as_string()}};
  Sources sources;
  for (const Json& entry : field.as_array()) {
    sources[entry.at("name").as_string()] = entry.at("template").as_string();
  }
  return sources;
}

Sources read_sources(const std::filesystem::path& folder, const TokenizerConfig& config) {
  Sources sources;
  if (auto text = read_file(folder / "chat_template.jinja")) sources["default"] = *text;
  if (auto text = read_file(folder / "additional_chat_templates" / "tool_use.jinja")) {
    sources["tool_use"] = *text;
  }
  if (sources.empty())
    sources = sources_in(read_model_object(folder / "chat_template.json")["chat_template"]);
  return sources.empty() ? sources_in(config["chat_template"]) : sources;
}

bool holds_jinja(std::string_view text) {
  return text.find("{{") != std::string_view::npos || text.find("{%") != std::string_view::npos;
}

/// A parsed template, or why there is none.
struct Program {
  std::string source;
  jinja::Block block;
  std::optional<std::string> error;
};

Program compile(const std::string& source) {
  try {
    return {source, jinja::parse(source)};
  } catch (const InvalidArgument& error) {
    return {source, {}, fmt::format("cannot parse the chat template: {}", error.what())};
  }
}

/// The first form in which the template shows all of the conversation. If it fails in every form,
/// the plainest one is left to report why.
MessageForm choose_form(const Conversation& conversation,
                        const std::function<std::string(const Conversation&)>& render) {
  std::vector<std::string> least_left_out;
  for (const MessageForm form : kMessageForms) {
    const TemplateProbe probe(in_form(conversation, form));
    std::optional<std::vector<std::string>> left_out;
    try {
      left_out = probe.left_out_of(render(probe.twin()));
    } catch (const InvalidArgument&) {
      continue;  // The template was written for another form.
    }
    if (!left_out) continue;
    if (left_out->empty()) return form;
    if (least_left_out.empty() || left_out->size() < least_left_out.size()) {
      least_left_out = std::move(*left_out);
    }
  }
  if (least_left_out.empty()) return {};
  fail<InvalidArgument>("the chat template would leave out {}; remove that, or give a template {}",
                        least_left_out.front(), kHowToGiveOne);
}

}  // namespace

struct ChatTemplate::State {
  const Program& program_for(const Conversation& conversation) const {
    return for_tools && !conversation.variables["tools"].is_null() ? *for_tools : standard;
  }

  Program standard{.error = fmt::format("the model has no chat template; give it a plain prompt, "
                                        "or a template {}",
                                        kHowToGiveOne)};
  std::optional<Program> for_tools;
  std::map<std::string, std::string> special_tokens;
};

ChatTemplate ChatTemplate::load(const std::filesystem::path& folder) {
  auto state = std::make_shared<State>();
  try {
    const TokenizerConfig config = TokenizerConfig::load(folder);
    state->special_tokens = config.special_tokens();
    for (const auto& [name, source] : read_sources(folder, config)) {
      if (name == "tool_use") state->for_tools = compile(source);
      if (name == "default") state->standard = compile(source);
    }
  } catch (const Error& error) {
    state->standard.error = fmt::format("cannot read the model's chat template: {}", error.what());
  }
  return ChatTemplate(std::move(state));
}

ChatTemplate ChatTemplate::replaced_by(const std::string& given) const {
  auto state = std::make_shared<State>();
  state->standard = compile(read_template(given));
  state->special_tokens = state_->special_tokens;
  return ChatTemplate(std::move(state));
}

std::string ChatTemplate::render(Conversation conversation, const WallTime& time) const {
  if (!conversation.continued_field.empty()) {
    return render_to_continue(std::move(conversation),
                              [&](Conversation tagged) { return render(std::move(tagged), time); });
  }
  const Program& program = state_->program_for(conversation);
  if (program.error) throw InvalidArgument(*program.error);
  const auto run = [&](const Conversation& shaped) {
    jinja::Namespace variables = chat_variables(shaped, time);
    for (const auto& [name, text] : state_->special_tokens) variables.try_emplace(name, text);
    return jinja::render(program.block, std::move(variables));
  };
  adapt_to_template(program.source, conversation);
  const MessageForm form = choose_form(conversation, run);
  try {
    return run(in_form(std::move(conversation), form));
  } catch (const jinja::Refusal& refusal) {
    fail<InvalidArgument>("the chat template refuses these messages: {}", refusal.what());
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("the chat template fails on these messages: {}", error.what());
  }
}

const std::string& ChatTemplate::source_for(const Conversation& conversation) const {
  return state_->program_for(conversation).source;
}

TokenizerInfo ChatTemplate::info() const {
  return {.special_tokens = state_->special_tokens, .chat_template = state_->standard.source};
}

std::string read_template(const std::string& given) try {
  std::optional<std::string> source = holds_jinja(given) ? given : read_file(given);
  if (!source) fail("{} is neither a file nor a Jinja template", Json(given).excerpt());
  if (!holds_jinja(*source)) fail("{} holds no Jinja template", given);
  jinja::parse(*source);
  return std::move(*source);
} catch (const Error& error) {
  fail<InvalidArgument>("chat_template: {}", error.what());
}

}  // namespace lockstep::text
