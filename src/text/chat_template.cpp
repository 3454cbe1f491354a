#include "text/chat_template.h"

#include <map>
#include <optional>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "text/chat_variables.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"

namespace lockstep::text {
namespace {

/// Templates by name. Only "default" and "tool_use" are ever chosen.
using Sources = std::map<std::string, std::string>;

Json read_object(const std::filesystem::path& path) {
  Json file = read_model_json(path).value_or(Json::Object{});
  if (!file.is_object()) fail<ModelError>("{} holds no JSON object", path.string());
  return file;
}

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

Sources read_sources(const std::filesystem::path& folder, const Json& config) {
  Sources sources;
  if (auto text = read_file(folder / "chat_template.jinja")) sources["default"] = *text;
  if (auto text = read_file(folder / "additional_chat_templates" / "tool_use.jinja")) {
    sources["tool_use"] = *text;
  }
  if (sources.empty())
    sources = sources_in(read_object(folder / "chat_template.json")["chat_template"]);
  return sources.empty() ? sources_in(config["chat_template"]) : sources;
}

/// bos_token and its kin, each a string or an object with a "content".
void add_special_tokens(const Json& file, jinja::Namespace& tokens) {
  for (const auto& [name, value] : file.as_object()) {
    const Json& text = value.is_object() ? value["content"] : value;
    if (name.ends_with("_token") && text.is_string()) tokens[name] = text.as_string();
  }
}

jinja::Namespace read_special_tokens(const std::filesystem::path& folder, const Json& config) {
  jinja::Namespace tokens;
  const Json map = read_object(folder / "special_tokens_map.json");
  // transformers lets the map override only a config of the older kind.
  const bool config_is_current = config.find("added_tokens_decoder") != nullptr;
  add_special_tokens(config_is_current ? map : config, tokens);
  add_special_tokens(config_is_current ? config : map, tokens);
  return tokens;
}

/// A parsed template, or why there is none.
struct Program {
  jinja::Block block;
  std::optional<std::string> error;
};

Program compile(const std::string& source) {
  try {
    return {jinja::parse(source)};
  } catch (const InvalidArgument& error) {
    return {.error = fmt::format("cannot parse the model's chat template: {}", error.what())};
  }
}

}  // namespace

struct ChatTemplate::State {
  Program standard{.error = "the model has no chat template; give it a plain prompt instead"};
  std::optional<Program> for_tools;
  jinja::Namespace special_tokens;
  std::string source;
};

ChatTemplate ChatTemplate::load(const std::filesystem::path& folder) {
  auto state = std::make_shared<State>();
  try {
    const Json config = read_object(folder / "tokenizer_config.json");
    state->special_tokens = read_special_tokens(folder, config);
    for (const auto& [name, source] : read_sources(folder, config)) {
      if (name == "tool_use") state->for_tools = compile(source);
      if (name != "default") continue;
      state->standard = compile(source);
      state->source = source;
    }
  } catch (const Error& error) {
    state->standard.error = fmt::format("cannot read the model's chat template: {}", error.what());
  }
  ChatTemplate result;
  result.state_ = std::move(state);
  return result;
}

std::string ChatTemplate::render(const Chat& chat) const {
  static const State kNoTemplate;
  const State& state = state_ ? *state_ : kNoTemplate;
  jinja::Namespace variables = chat_variables(chat);
  variables.insert(state.special_tokens.begin(), state.special_tokens.end());

  const bool uses_tools = state.for_tools && !variables["tools"].is_none();
  const Program& program = uses_tools ? *state.for_tools : state.standard;
  if (program.error) throw InvalidArgument(*program.error);
  try {
    return jinja::render(program.block, std::move(variables));
  } catch (const jinja::Refusal& refusal) {
    fail<InvalidArgument>("the chat template refuses these messages: {}", refusal.what());
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("the chat template fails on these messages: {}", error.what());
  }
}

TokenizerInfo ChatTemplate::info() const {
  if (!state_) return {};
  TokenizerInfo info{.chat_template = state_->source};
  for (const auto& [name, text] : state_->special_tokens)
    info.special_tokens[name] = text.as_string();
  return info;
}

}  // namespace lockstep::text
