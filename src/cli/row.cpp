#include "cli/row.h"

#include <algorithm>

#include "base/error.h"
#include "base/request_fields.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kPromptKeys[] = {"prompt", "prompt_token_ids", "messages"};
constexpr std::string_view kTemplateKeys[] = {"tools", "chat_template_kwargs"};
constexpr std::string_view kRequestKeys[] = {"images", "lora"};

template <typename Keys>
bool is_among(const Keys& keys, std::string_view key) {
  return std::ranges::find(keys, key) != std::end(keys);
}

// In a user's message the images come first, unless the text says where they go.
Prompt text_prompt(const std::string& text, size_t images, const RowDefaults& defaults) {
  if (!defaults.chat) return text;
  if (images == 0 || text.find("<image>") != std::string::npos) return Chat::of({{"user", text}});
  Json::Array parts(images, Json::Object{{"type", "image"}});
  parts.emplace_back(Json::Object{{"type", "text"}, {"text", text}});
  const Json message = Json::Object{{"role", "user"}, {"content", parts}};
  return Chat{Json(Json::Array{message}).dump()};
}

std::vector<Image> read_images(const Json& value) {
  if (value.is_string()) return {ImageReference{value.as_string()}};
  std::vector<Image> images;
  for (const Json& item : value.as_array()) images.emplace_back(ImageReference{item.as_string()});
  return images;
}

Prompt read_prompt(const Json& row, size_t images, const RowDefaults& defaults) {
  std::string_view key;
  for (const std::string_view candidate : kPromptKeys) {
    if (row[candidate].is_null()) continue;
    if (!key.empty()) fail<InvalidArgument>("a row cannot have both {} and {}", key, candidate);
    key = candidate;
  }
  if (key.empty()) fail<InvalidArgument>("a row needs prompt, prompt_token_ids or messages");
  return under_key(key, [&]() -> Prompt {
    if (key == "prompt") return text_prompt(row[key].as_string(), images, defaults);
    if (key == "prompt_token_ids") return parse_token_ids(row[key]);
    for (const Json& message : row[key].as_array()) message.at("role").as_string();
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

void read_labels(const Json& row, RowLabels& labels) {
  SamplingParams unused;
  for (const auto& [key, value] : row.as_object()) {
    if (key == "id") {
      labels.id = value;
    } else if (!is_among(kPromptKeys, key) && !is_among(kTemplateKeys, key) &&
               !is_among(kRequestKeys, key) && !set_sampling_field(unused, key, nullptr)) {
      labels.extra.emplace_back(key, value);
    }
  }
}

void read_json_row(const std::string& text, const RowDefaults& defaults, ParsedRow& parsed) {
  const Json row = Json::parse(text);
  read_labels(row, parsed.labels);
  Request& request = parsed.request;
  if (const Json& lora = row["lora"]; !lora.is_null()) {
    request.lora = under_key("lora", [&] { return lora.as_string(); });
  }
  if (const Json& images = row["images"]; !images.is_null()) {
    request.images = under_key("images", [&] { return read_images(images); });
  }
  request.prompt = read_prompt(row, request.images.size(), defaults);
  add_template_variables(row, request.prompt);
  for (const auto& member : row.as_object()) {
    under_key(member.first,
              [&] { set_sampling_field(request.params, member.first, member.second); });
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

}  // namespace

ParsedRow parse_row(const InputRow& row, const RowDefaults& defaults) {
  ParsedRow parsed;
  parsed.labels.index = row.index;
  parsed.request.params = defaults.params;
  parsed.request.seed_index = row.index;
  parsed.request.lora = defaults.lora;
  try {
    if (row.text.size() > kMaxRowBytes) {
      fail<InvalidArgument>("the row is longer than the limit of {} MiB", kMaxRowBytes >> 20);
    }
    if (row.format == InputFormat::kJsonl) {
      read_json_row(row.text, defaults, parsed);
    } else {
      if (row.format == InputFormat::kAuto) refuse_json_in_text(row.text);
      parsed.request.images = read_images(defaults.images);
      parsed.request.prompt = text_prompt(row.text, defaults.images.size(), defaults);
    }
  } catch (const InvalidArgument& error) {
    parsed.error = error.what();
  }
  return parsed;
}

}  // namespace lockstep::cli
