#include "server/protocol/messages.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace lockstep::server {
namespace {

bool is_base64_character(unsigned char c) {
  return std::isalnum(c) != 0 || std::string_view("+/=-_\r\n").find(c) != std::string_view::npos;
}

// Rebuilt from what is known, so that no other key can lead the engine to an image.
Json read_part(const Json& part, std::vector<Image>& images) {
  if (part.is_string()) return Json::Object{{"type", "text"}, {"text", part}};
  const std::string& type = part.at("type").as_string();
  if (type == "text" || type == "refusal") {
    return Json::Object{{"type", "text"}, {"text", part.at(type).as_string()}};
  }
  if (type != "image_url") {
    fail<InvalidArgument>("a part's type must be text or image_url, not {}", Json(type).excerpt());
  }
  images.push_back(inline_image(part.at("image_url")));
  return Json::Object{{"type", "image"}};
}

Json read_content(const Json& content, bool keeps_parts, std::vector<Image>& images) {
  if (content.is_null()) return "";
  if (!content.is_array()) return content.as_string();
  Json::Array parts;
  std::string text;
  for (const Json& given : content.as_array()) {
    const Json& part = parts.emplace_back(read_part(given, images));
    if (part["text"].is_string()) text += (parts.size() > 1 ? "\n" : "") + part["text"].as_string();
  }
  return keeps_parts ? Json(std::move(parts)) : Json(std::move(text));
}

// OpenAI's arguments are JSON in a string, and templates expect the object.
Json read_tool_call(Json call) {
  Json function = call.at("function");
  if (!function["arguments"].is_string()) return call;
  const std::string& arguments = function["arguments"].as_string();
  try {
    function.set("arguments", Json::parse(arguments.empty() ? "{}" : arguments));
  } catch (const InvalidArgument&) {
    return call;  // A model wrote them, and the conversation goes on all the same.
  }
  call.set("function", std::move(function));
  return call;
}

// Templates ask whether a key is there, so the null members of a reply that is sent back must go.
Json read_message(const Json& given, bool keeps_parts, std::vector<Image>& images) {
  Json::Object message{{"role", given.at("role").as_string()},
                       {"content", read_content(given["content"], keeps_parts, images)}};
  for (const auto& [key, value] : given.as_object()) {
    if (key == "role" || key == "content" || value.is_null()) continue;
    if (key != "tool_calls") {
      message.emplace_back(key, value);
    } else if (!value.as_array().empty()) {
      Json::Array calls;
      std::ranges::transform(value.as_array(), std::back_inserter(calls), read_tool_call);
      message.emplace_back(key, std::move(calls));
    }
  }
  return message;
}

}  // namespace

Image inline_image(const Json& given) {
  const std::string& text = (given.is_object() ? given.at("url") : given).as_string();
  if (text.starts_with("data:")) return ImageReference{text};
  if (!text.empty() && std::ranges::all_of(text, is_base64_character)) {
    return ImageReference{"data:;base64," + text};
  }
  fail<InvalidArgument>(
      "an image must be a data URL or base64, since the server opens no file and fetches no URL");
}

Messages parse_messages(const Json& given, bool keeps_parts) {
  if (given.as_array().empty()) fail<InvalidArgument>("the list is empty");
  Messages messages;
  Json::Array list;
  for (const Json& message : given.as_array()) {
    list.push_back(read_message(message, keeps_parts, messages.images));
  }
  messages.json = Json(std::move(list)).dump();
  return messages;
}

}  // namespace lockstep::server
