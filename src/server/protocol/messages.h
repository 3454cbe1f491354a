#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "lockstep/image.h"

/// The engine opens any file or URL that an image names. So none of a client's images reaches it
/// but through these functions, which make a data URL or throw InvalidArgument.
namespace lockstep::server {

/// From a data URL or base64, as a string or as {"url": ...}.
Image inline_image(const Json& given);

struct Messages {
  std::string json;  ///< As chat templates take them, with {"type": "image"} for each image.
  std::vector<Image> images;
};

/// From OpenAI's `messages`. Templates of text models take a message's content as one string.
Messages parse_messages(const Json& given, bool keeps_parts);

}  // namespace lockstep::server
