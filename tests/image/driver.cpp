// Answers requests about images, for the Python tests. Pixels come back in the file named "out".

#include "support/driver.h"

#include <fstream>

#include "image/codecs/decode.h"
#include "image/fetch/public_address.h"
#include "image/fetch/source.h"
#include "image/prompt.h"

namespace lockstep::image {
namespace {

int int_of(const Json& request, std::string_view key) {
  return static_cast<int>(request.at(key).as_int());
}

void write_bytes(std::ofstream& out, std::span<const uint8_t> bytes) {
  out.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

Json give_pixels(const RgbImage& image, std::ofstream& out) {
  write_bytes(out, image.pixels);
  return std::vector{image.height, image.width, kChannels};
}

std::vector<Image> images_of(const Json& request) {
  std::vector<Image> images;
  for (const Json& text : request.at("images").as_array()) {
    images.emplace_back(ImageReference{text.as_string()});
  }
  return images;
}

Access access_of(const Json& request) {
  EngineOptions options;
  for (const Json& folder : request.at("folders").as_array()) {
    options.allowed_local_media_path.push_back(folder.as_string());
  }
  for (const Json& host : request.at("hosts").as_array()) {
    options.allowed_media_domains.push_back(host.as_string());
  }
  return Access(options);
}

Json place(const Json& request, std::ofstream& out) {
  const std::string& folder = request.at("folder").as_string();
  const Processor processor = Processor::load(folder);
  const ImagePrompt prompt =
      place_images(ids_of(request.at("ids")), images_of(request), access_of(request), processor,
                   *text::Tokenizer::load(folder), int_of(request, "max_model_len"));
  std::vector<int> positions;
  std::vector<uint64_t> hashes;
  for (const auto& [source, hash, tile_positions] : prompt.images) {
    positions.insert(positions.end(), tile_positions.begin(), tile_positions.end());
    hashes.push_back(hash.low);
    for (const RgbImage& tile : processor.tiles(pixels_of(source))) write_bytes(out, tile.pixels);
  }
  Json::Array table;
  for (const auto& channel : processor.normalization()) {
    table.emplace_back(std::vector<double>(channel.begin(), channel.end()));
  }
  return Json::Object{
      {"ids", prompt.tokens}, {"positions", positions}, {"hashes", hashes}, {"table", table}};
}

Json answer(const Json& request) {
  const std::string& command = request.at("command").as_string();
  if (command == "is_private") return has_private_address(request.at("address").as_string());
  std::ofstream out(request.at("out").as_string(), std::ios::binary);
  if (command == "place") return place(request, out);
  const RgbImage image =
      decode(load_reference(request.at("image").as_string(), access_of(request)));
  if (command == "decode") return give_pixels(image, out);
  if (command != "resize") fail("unknown command {}", command);
  const Size size{int_of(request, "width"), int_of(request, "height")};
  return give_pixels(resize(image, size, static_cast<Filter>(int_of(request, "filter"))), out);
}

}  // namespace
}  // namespace lockstep::image

int main() { lockstep::answer_requests(lockstep::image::answer); }
