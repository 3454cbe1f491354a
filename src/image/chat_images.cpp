#include "image/chat_images.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/json.h"

namespace lockstep::image {
namespace {

bool is_image_part(const Json& part) {
  if (!part.is_object()) return false;
  const Json& type = part["type"];
  if (type.is_null()) return !part["image_url"].is_null();
  return type == "image" || type == "image_url" || type == "input_image";
}

/// Under OpenAI's key or one of transformers'. Nothing for a bare {"type": "image"}.
std::optional<std::string> reference_in(const Json& part) {
  for (const char* key : {"image_url", "image", "url", "path", "base64"}) {
    if (part[key].is_null()) continue;
    const Json& value = part[key].is_object() ? part[key]["url"] : part[key];
    if (value.is_string()) return value.as_string();
    fail<InvalidArgument>(R"(an image part's {} must be a string or {{"url": ...}}, not {})", key,
                          part[key].excerpt());
  }
  if (part["type"] == "image") return std::nullopt;
  fail<InvalidArgument>("the part {} names no image", part.excerpt());
}

class ImageCollector {
 public:
  explicit ImageCollector(std::vector<Image> given) : given_(std::move(given)) {}

  /// The message with bare image parts.
  Json visit(Json message) {
    if (!message.is_object() || !message["content"].is_array()) return message;
    Json::Array parts = message["content"].as_array();
    for (Json& part : parts) {
      if (!is_image_part(part)) continue;
      collect(reference_in(part));
      part = Json::Object{{"type", "image"}};
    }
    message.set("content", std::move(parts));
    return message;
  }

  std::vector<Image> finish() && {
    while (used_ < given_.size()) collect(std::nullopt);
    return std::move(images_);
  }

 private:
  // If `given` runs short, the prompt has more placeholders than images, and fails for that.
  void collect(std::optional<std::string> reference) {
    if (reference) {
      images_.emplace_back(ImageReference{std::move(*reference)});
    } else if (used_ < given_.size()) {
      images_.push_back(std::move(given_[used_++]));
    }
  }

  std::vector<Image> given_;
  size_t used_ = 0;
  std::vector<Image> images_;
};

Json text_part(const Json& text) { return Json::Object{{"type", "text"}, {"text", text}}; }

Json standard_part(const Json& part) {
  if (part.is_string()) return text_part(part);
  if (part.is_object()) {
    const Json& type = part["type"];
    if (type == "image") return part;
    const bool is_text = type == "text" || type == "input_text";
    if (is_text && part["text"].is_string()) return text_part(part["text"]);
  }
  fail<InvalidArgument>("a message's parts must be text or images, not {}", part.excerpt());
}

/// Nothing if they are malformed, which rendering will report.
std::optional<Json::Array> messages_of(const Chat& chat) {
  try {
    return Json::parse(chat.messages_json).as_array();
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace

std::vector<Image> take_chat_images(Chat& chat, std::vector<Image> given) {
  std::optional<Json::Array> messages = messages_of(chat);
  if (!messages) return given;
  ImageCollector collector(std::move(given));
  for (Json& message : *messages) message = collector.visit(std::move(message));
  std::vector<Image> images = std::move(collector).finish();
  if (!images.empty()) chat.messages_json = Json(std::move(*messages)).dump();
  return images;
}

void put_text_in_parts(Chat& chat) {
  std::optional<Json::Array> messages = messages_of(chat);
  if (!messages) return;
  for (Json& message : *messages) {
    if (!message.is_object()) continue;
    const Json& content = message["content"];
    if (!content.is_string() && !content.is_array()) continue;
    Json::Array parts = content.is_array() ? content.as_array() : Json::Array{content};
    std::ranges::transform(parts, parts.begin(), standard_part);
    message.set("content", std::move(parts));
  }
  chat.messages_json = Json(std::move(*messages)).dump();
}

}  // namespace lockstep::image
