#include "protocol/rows/row.h"

#include <algorithm>

#include "base/error.h"
#include "fields/request_fields.h"
#include "protocol/rows/openai_row.h"
#include "protocol/rows/row_keys.h"

namespace lockstep::protocol {
namespace {

// In a user's message the images come first, unless the text says where they go.
Prompt text_prompt(const std::string& text, size_t images, const RowDefaults& defaults) {
  if (!defaults.chat) return text;
  if (images == 0 || text.find("<image>") != std::string::npos) return Chat::of({{"user", text}});
  Json::Array parts(images, Json::Object{{"type", "image"}});
  parts.emplace_back(Json::Object{{"type", "text"}, {"text", text}});
  const Json message = Json::Object{{"role", "user"}, {"content", parts}};
  return Chat{Json(Json::Array{message}).dump()};
}

// Hugging Face's data sets store an image as {"bytes": ..., "path": ...}.
Image read_image(const Json& value) {
  if (!value.is_object()) return ImageReference{value.as_string()};
  return ImageReference{(value["bytes"].is_null() ? value.at("path") : value["bytes"]).as_string()};
}

std::vector<Image> read_images(const Json& value) {
  if (!value.is_array()) return {read_image(value)};
  std::vector<Image> images;
  for (const Json& item : value.as_array()) images.push_back(read_image(item));
  return images;
}

// verl's data sets have their messages in `prompt`.
Prompt read_any_prompt(const Json& value, size_t images, const RowDefaults& defaults) {
  if (!value.is_array()) return text_prompt(value.as_string(), images, defaults);
  if (value.as_array().empty() || value.as_array()[0].is_number()) return parse_token_ids(value);
  return Chat{value.dump()};
}

Prompt read_prompt(const Json& row, size_t images, const RowDefaults& defaults) {
  std::string_view key;
  for (const std::string_view candidate : kPromptKeys) {
    if (row[candidate].is_null()) continue;
    if (!key.empty()) fail<InvalidArgument>("a row cannot have both {} and {}", key, candidate);
    key = candidate;
  }
  if (key.empty()) {
    fail<InvalidArgument>(
        "a row needs prompt, prompt_token_ids or messages, or --prompt-key must name another key");
  }
  return under_key(key, [&]() -> Prompt {
    if (key == "prompt") return read_any_prompt(row[key], images, defaults);
    if (key == "prompt_token_ids") return parse_token_ids(row[key]);
    return Chat{row[key].dump()};
  });
}

void add_template_variables(const Json& row, Prompt& prompt) {
  const Json& kwargs = row["chat_template_kwargs"];
  const Json& tools = row["tools"];
  if (kwargs.is_null() && tools.is_null()) return;
  Chat* chat = std::get_if<Chat>(&prompt);
  if (chat == nullptr) {
    fail<InvalidArgument>("tools and chat_template_kwargs need messages or --chat");
  }
  chat->variables_json = template_variables(tools, kwargs);
}

bool sets_turn(std::string_view key, const RowDefaults& defaults) {
  if (key == kGenerationPromptKey) return defaults.rows_set_generation_prompt;
  return is_turn_key(key) && !defaults.data_keys.contains(key);
}

void set_turn(const Json& row, const RowDefaults& defaults, Prompt& prompt) {
  Chat* chat = std::get_if<Chat>(&prompt);
  Json given = Json::Object{};
  for (const auto& [key, value] : row.as_object()) {
    if (value.is_null() || !sets_turn(key, defaults)) continue;
    if (chat == nullptr) fail<InvalidArgument>("{} needs messages or --chat", key);
    given.set(key, value);
  }
  protocol::Fields fields(given);
  if (chat != nullptr) protocol::read_turn_fields(fields, *chat);
}

// For a row that has nothing but its prompt to say.
void use_defaults(const RowDefaults& defaults, Request& request) {
  request.params = defaults.params_for(std::holds_alternative<Chat>(request.prompt));
  if (Chat* chat = std::get_if<Chat>(&request.prompt))
    chat->add_generation_prompt = defaults.add_generation_prompt;
}

void read_own_row(const Json& row, const RowDefaults& defaults, Request& request) {
  if (const Json& lora = row["lora"]; !lora.is_null()) {
    request.lora = under_key("lora", [&] { return lora.as_string(); });
  }
  if (const Json& images = row["images"]; !images.is_null()) {
    request.images = under_key("images", [&] { return read_images(images); });
  }
  request.prompt = read_prompt(row, request.images.size(), defaults);
  use_defaults(defaults, request);
  add_template_variables(row, request.prompt);
  set_turn(row, defaults, request.prompt);
  for (const auto& member : row.as_object()) {
    if (defaults.data_keys.contains(member.first)) continue;
    under_key(member.first,
              [&] { set_sampling_field(request.params, member.first, member.second); });
  }
  if (defaults.data_keys.contains("structured_outputs")) return;
  read_structure_aliases([&](std::string_view key) -> const Json& { return row[key]; },
                         request.params.structured_outputs);
}

void read_keyed_row(const Json& row, const RowDefaults& defaults, Request& request) {
  const std::string& key = defaults.prompt_key;
  if (row[key].is_null()) {
    fail<InvalidArgument>("the row has no {}, which --prompt-key names", Json(key).excerpt());
  }
  request.prompt = under_key(key, [&] { return read_any_prompt(row[key], 0, defaults); });
  use_defaults(defaults, request);
}

/// Which keys of a row make its request.
enum class RowLayout { kOwn, kKeyed, kOpenAi };

RowLayout layout_of(const Json& row, const RowDefaults& defaults) {
  if (!defaults.prompt_key.empty()) return RowLayout::kKeyed;
  const auto has = [&](std::string_view key) { return !row[key].is_null(); };
  const bool has_body = row["body"].is_object() && std::ranges::none_of(kPromptKeys, has);
  return has_body ? RowLayout::kOpenAi : RowLayout::kOwn;
}

bool holds_prompt(std::string_view key, RowLayout layout, const RowDefaults& defaults) {
  if (layout == RowLayout::kKeyed) return key == defaults.prompt_key;
  return layout == RowLayout::kOpenAi ? key == "body" : is_prompt_key(key);
}

bool holds_setting(std::string_view key, RowLayout layout, const RowDefaults& defaults) {
  if (layout != RowLayout::kOwn) return layout == RowLayout::kOpenAi && is_openai_key(key);
  if (is_structure_alias(key)) return !defaults.data_keys.contains("structured_outputs");
  if (defaults.data_keys.contains(key)) return false;
  return key == kGenerationPromptKey ? defaults.rows_set_generation_prompt : is_request_key(key);
}

// Parquet gives each object of a column the keys of all the others too.
Json without_null_members(const Json& value) {
  if (value.is_array()) {
    Json::Array items;
    std::ranges::transform(value.as_array(), std::back_inserter(items), without_null_members);
    return items;
  }
  if (!value.is_object()) return value;
  Json::Object members;
  for (const auto& [key, member] : value.as_object()) {
    if (!member.is_null()) members.emplace_back(key, without_null_members(member));
  }
  return members;
}

void read_labels(const Json& row, RowLayout layout, const RowDefaults& defaults,
                 ParsedRow& parsed) {
  const bool has_custom_id = layout == RowLayout::kOpenAi && row.find("custom_id") != nullptr;
  for (const auto& [key, value] : row.as_object()) {
    if (holds_prompt(key, layout, defaults)) {
      if (defaults.keep_prompt && !value.is_null()) parsed.labels.extra.emplace_back(key, value);
    } else if (key == (has_custom_id ? "custom_id" : "id")) {
      parsed.labels.id = value;
    } else if (!holds_setting(key, layout, defaults)) {
      parsed.labels.extra.emplace_back(key, value);
      if (layout != RowLayout::kKeyed) parsed.unknown_keys.push_back(key);
    }
  }
}

void read_json_row(const InputRow& input, const RowDefaults& defaults, const Catalog& catalog,
                   ParsedRow& parsed) {
  Json row = Json::parse(input.text);
  if (input.format == InputFormat::kJson && row.is_string()) {
    row = Json::Object{{defaults.prompt_key.empty() ? "prompt" : defaults.prompt_key, row}};
  }
  const RowLayout layout = layout_of(row, defaults);
  read_labels(row, layout, defaults, parsed);
  if (input.format == InputFormat::kParquet) row = without_null_members(row);
  switch (layout) {
    case RowLayout::kOwn: read_own_row(row, defaults, parsed.request); break;
    case RowLayout::kKeyed: read_keyed_row(row, defaults, parsed.request); break;
    case RowLayout::kOpenAi: parsed.request = read_openai_row(row, defaults, catalog); break;
  }
}

// Catches JSON Lines under a title, which made the file look like plain text.
void refuse_json_in_text(const std::string& text) {
  if (!text.starts_with('{')) return;
  for (const std::string_view key : kPromptKeys) {
    if (text.find(fmt::format("\"{}\"", key)) == std::string::npos) continue;
    fail<InvalidArgument>(
        "this looks like JSON, but the first row is plain text; pass --input-format jsonl or text");
  }
}

void read_text_row(const InputRow& row, const RowDefaults& defaults, ParsedRow& parsed) {
  if (defaults.keep_prompt) parsed.labels.extra.emplace_back("prompt", row.text);
  if (row.format == InputFormat::kAuto) refuse_json_in_text(row.text);
  parsed.request.images = read_images(defaults.images);
  parsed.request.prompt = text_prompt(row.text, defaults.images.size(), defaults);
  use_defaults(defaults, parsed.request);
}

}  // namespace

ParsedRow parse_row(const InputRow& row, const RowDefaults& defaults, const Catalog& catalog) {
  ParsedRow parsed;
  parsed.labels.index = row.index;
  parsed.request.lora = defaults.lora;
  try {
    if (!row.error.empty()) throw InvalidArgument(row.error);
    if (row.text.size() > kMaxRowBytes) {
      fail<InvalidArgument>("the row is longer than the limit of {} MiB", kMaxRowBytes >> 20);
    }
    if (row.is_json()) {
      read_json_row(row, defaults, catalog, parsed);
    } else {
      read_text_row(row, defaults, parsed);
    }
  } catch (const InvalidArgument& error) {
    parsed.error = error.what();
  }
  parsed.request.seed_index = row.index;
  return parsed;
}

}  // namespace lockstep::protocol
