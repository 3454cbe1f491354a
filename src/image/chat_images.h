#pragma once

#include <vector>

#include "lockstep/request.h"

namespace lockstep::image {

/// All the images of a chat, in the order of its parts. Each image part becomes {"type": "image"},
/// which is what templates know; one that names no image takes the next of `given`. What is left
/// of `given` comes last. Throws InvalidArgument for a malformed part.
std::vector<Image> take_chat_images(Chat& chat, std::vector<Image> given);

/// Makes each content a list of "text" and "image" parts, since vision models' templates silently
/// drop all else. Throws InvalidArgument for a part that is neither.
void put_text_in_parts(Chat& chat);

}  // namespace lockstep::image
