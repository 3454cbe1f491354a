#pragma once

#include <vector>

#include "lockstep/request.h"

namespace lockstep::image {

/// All the images of a chat, in the order of its parts. Each image part becomes {"type": "image"},
/// which is what templates know; one that names no image takes the next of `given`. What is left
/// of `given` comes last. Throws InvalidArgument for a malformed part.
std::vector<Image> take_chat_images(Chat& chat, std::vector<Image> given);

/// Makes each string content a list of one text part. Some vision models' templates know only
/// lists, and silently drop a string.
void put_text_in_parts(Chat& chat);

}  // namespace lockstep::image
