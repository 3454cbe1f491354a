#include "cli/common/vllm_flags.h"

#include "fields/engine_options.h"
#include "fields/vllm_options.h"

namespace lockstep::cli {
namespace {

Json json_or_word(const std::string& text) try {
  return Json::parse(text);
} catch (const InvalidArgument&) {
  return text;
}

void set_engine_option(EngineOptions& options, std::string_view name, const Json& given) {
  fields::for_each_row(fields::kEngineOptions, options, [&](const auto& row, auto& value) {
    if constexpr (!std::is_same_v<decltype(value), bool&>) {
      if (row.name == name) parse_into(given.is_string() ? given.as_string() : given.dump(), value);
    }
  });
}

void add_section_flag(Command command, const std::string& section, EngineOptions& options) {
  const auto& names = fields::vllm_sections().at(section);
  Flag flag = command.add_hidden(fields::flag_name(section), [&](const std::string& text) {
    const Json given = Json::parse(text);
    for (const auto& [key, value] : given.as_object()) {
      if (!names.contains(key)) fail<InvalidArgument>("the key {} is not supported", key);
      if (!value.is_null()) set_engine_option(options, names.at(key), value);
    }
  });
  for (const auto& [key, name] : names) flag.excludes(fields::flag_name(name));
}

}  // namespace

void add_vllm_flags(Command command, EngineOptions& options) {
  for (const auto& [section, names] : fields::vllm_sections())
    add_section_flag(command, section, options);
  for (const fields::VllmOption& option : fields::vllm_options()) {
    const std::string flag = fields::flag_name(option.name);
    if (option.is_switch()) {
      command.add_hidden_switch(flag, [&option](bool is_on) { option.check(is_on); });
    } else {
      command.add_hidden(flag, [&option](const auto& text) { option.check(json_or_word(text)); });
    }
  }
}

}  // namespace lockstep::cli
