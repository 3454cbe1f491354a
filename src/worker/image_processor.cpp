#include "worker/image_processor.h"

#include "base/error.h"
#include "weights/files/model_folder.h"

namespace lockstep::worker {

std::optional<image::Processor> load_image_processor(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const char* file : weights::kImageFiles) {
    if (std::filesystem::exists(folder / file, ignored)) return image::Processor::load(folder);
  }
  return std::nullopt;
}

void check_fit(const image::Processor& processor, const models::VisionSpec& vision) {
  if (processor.tile_size() == vision.tile_size && processor.tokens_per_tile() == vision.tokens())
    return;
  fail<ModelError>(
      "the image processor makes tiles of {} pixels (max_image_size) and {} tokens "
      "(image_seq_len), but the model takes those of {} and {}",
      processor.tile_size(), processor.tokens_per_tile(), vision.tile_size, vision.tokens());
}

}  // namespace lockstep::worker
