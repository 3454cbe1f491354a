#include "grammar/call_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "grammar/source.h"
#include "text/reply/syntax.h"

namespace lockstep::grammar {
namespace {

using text::CallFormat;
using text::CallPattern;
using text::kXmlParameterCloser;
using text::kXmlParameterOpener;

// With one space at most between its tokens, as templates write it.
std::string json_rule(const Json& schema) { return "%json " + schema_source(schema, " "); }

std::string lark_string(std::string_view text) { return Json(text).dump(); }

bool has_only_keys(const Json& schema, const text::Texts& keys) {
  return schema.is_object() && std::ranges::all_of(schema.as_object(), [&](const auto& member) {
           return std::ranges::count(keys, member.first) > 0;
         });
}

bool lists_its_keys(const Json& schema) {
  const Json& properties = schema["properties"];
  const auto is_listed = [&](const Json& key) {
    return key.is_string() && properties.find(key.as_string()) != nullptr;
  };
  return properties.is_object() &&
         has_only_keys(schema, {"type", "properties", "required", "additionalProperties", "title",
                                "description", "$defs", "$schema"}) &&
         (!schema["required"].is_array() ||
          std::ranges::all_of(schema["required"].as_array(), is_listed));
}

// As at OpenAI, a tool without a schema has no parameters. Keys that a schema does not name would
// only let the model ramble.
Json arguments_schema(const Json& function) {
  Json schema = function["parameters"];
  if (!schema.is_object() || schema.as_object().empty())
    schema = Json::Object{{"properties", Json::Object{}}};
  if (schema["type"].is_null()) schema.set("type", "object");
  if (lists_its_keys(schema) && schema["additionalProperties"].is_null())
    schema.set("additionalProperties", false);
  return schema;
}

// A string stands bare in this XML, where no keyword of its schema but `enum` can be enforced.
std::optional<std::string> xml_value(Json schema, const Json& definitions) {
  const std::vector<std::string> types = text::types_of(schema);
  if (types.empty()) return std::nullopt;
  const std::string closer = lark_string(fmt::format("\n{}", kXmlParameterCloser));
  if (std::ranges::count(types, "string") == 0) {
    if (!definitions.is_null()) schema.set("$defs", definitions);
    return fmt::format("{} {}", json_rule(schema), closer);
  }
  if (types.size() > 1 ||
      !has_only_keys(schema, {"type", "enum", "title", "description", "default", "examples"}))
    return std::nullopt;
  if (!schema["enum"].is_array()) return "xml_text";
  std::vector<std::string> options;
  for (const Json& option : schema["enum"].as_array()) options.push_back(option.dump());
  return fmt::format("({}) {}", fmt::join(options, " | "), closer);
}

/// Nothing if the schema says more than the XML can hold the model to.
std::optional<std::string> xml_arguments(const Json& schema) {
  if (!lists_its_keys(schema)) return std::nullopt;
  const Json::Array required =
      schema["required"].is_array() ? schema["required"].as_array() : Json::Array{};
  std::string rule;
  for (const auto& [name, property] : schema["properties"].as_object()) {
    const std::optional<std::string> value = xml_value(property, schema["$defs"]);
    if (!value || name.find('>') != std::string::npos) return std::nullopt;
    const std::string opener = lark_string(fmt::format("{}{}>\n", kXmlParameterOpener, name));
    const bool is_required = std::ranges::count(required, Json(name)) > 0;
    rule += fmt::format(R"(({} {} "\n"){} )", opener, *value, is_required ? "" : "?");
  }
  return rule;
}

std::string arguments_rule(CallFormat format, const Json& function) {
  const Json schema = arguments_schema(function);
  std::string json = json_rule(schema);
  if (format != CallFormat::kQwenXml) return json;
  return xml_arguments(schema).value_or(json + R"( "\n")");
}

/// Joins pieces of text, each of which may be a special token, and rules.
class RuleWriter {
 public:
  explicit RuleWriter(const text::Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void add_text(std::string_view text) { text_ += text; }

  void add_marker(std::string_view marker) {
    for (const TokenId id : tokenizer_.encode(marker, /*add_special_tokens=*/false)) {
      const bool is_special = !tokenizer_.spelling(id, /*skip_special_tokens=*/true);
      if (is_special && tokenizer_.bytes_of(id) == marker)
        return add_rule(fmt::format("<[{}]>", id));
    }
    add_text(marker);
  }

  void add_rule(std::string_view rule) {
    if (!text_.empty()) rule_ += lark_string(std::exchange(text_, {})) + " ";
    rule_.append(rule).append(" ");
  }

  std::string take() {
    add_rule("");
    return std::exchange(rule_, {});
  }

 private:
  const text::Tokenizer& tokenizer_;
  std::string text_;
  std::string rule_;
};

std::string call_rule(CallFormat format, const Json& function, RuleWriter& writer) {
  for (const std::string_view piece : text::syntax_of(format).pattern.call) {
    if (piece == CallPattern::kName) {
      writer.add_text(function["name"].as_string());
    } else if (piece == CallPattern::kArguments) {
      writer.add_rule(arguments_rule(format, function));
    } else {
      writer.add_marker(piece);
    }
  }
  return writer.take();
}

}  // namespace

std::string call_grammar(const text::ReplyRules& rules, const Json::Array& functions,
                         const StructuredOutputs& answer, const text::Tokenizer& tokenizer) {
  const CallPattern& pattern = text::syntax_of(*rules.calls).pattern;
  RuleWriter writer(tokenizer);
  std::vector<std::string> choices;
  choices.reserve(functions.size());
  for (const Json& function : functions)
    choices.push_back(call_rule(*rules.calls, function, writer));

  for (const std::string_view piece : pattern.first) writer.add_marker(piece);
  writer.add_rule("call");
  // Llama's templates refuse a turn with several calls.
  if (!rules.single_call && rules.calls != CallFormat::kLlama) {
    writer.add_rule("(");
    writer.add_text(pattern.between);
    writer.add_rule("call)*");
  }
  writer.add_marker(pattern.last);
  return fmt::format(
      "start: {}({}{})\n"
      "call: {}\n"
      "xml_text[lazy]: /(\\n|.)*/ {}\n",
      rules.reasoning ? R"(/\n{1,2}/? )" : "", writer.take(),
      answer.json.empty()
          ? ""
          : "| %json " + schema_source(Json::parse(answer.json), answer.whitespace_pattern),
      fmt::join(choices, "\n  | "), lark_string(kXmlParameterCloser));
}

}  // namespace lockstep::grammar
