#pragma once

#include <filesystem>
#include <optional>

#include "image/processor.h"
#include "models/model.h"

namespace lockstep::worker {

/// Nothing if the folder has no processor's files, as when only a model was saved. It then serves
/// text alone. Throws ModelError.
std::optional<image::Processor> load_image_processor(const std::filesystem::path& folder);

/// Throws ModelError unless the processor makes the tiles that the encoder takes.
void check_fit(const image::Processor& processor, const models::VisionSpec& vision);

}  // namespace lockstep::worker
