#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "image/fetch/access.h"
#include "lockstep/image.h"

namespace lockstep::image {

constexpr int64_t kMaxFileBytes = int64_t{256} << 20;

/// The bytes that a path, file URL, HTTP or HTTPS URL, data URL or base64 text stands for. A
/// download has $LOCKSTEP_IMAGE_FETCH_TIMEOUT seconds (30) in all. Throws InvalidArgument.
std::string load_reference(std::string_view reference, const Access& access);

/// The image, with those bytes in place of a reference.
Image load(Image image, const Access& access);

}  // namespace lockstep::image
