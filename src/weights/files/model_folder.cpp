#include "weights/files/model_folder.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/os/file.h"

namespace lockstep::weights {

ModelFolder::ModelFolder(std::filesystem::path path, std::filesystem::path text_path)
    : path_(std::move(path)), text_path_(std::move(text_path)) {
  add(kConfigFile);
  add(kGenerationConfigFile);
  for (const char* file : kTextFiles) add(file);
  for (const char* file : kImageFiles) add(file);
}

std::filesystem::path ModelFolder::path_of(const std::string& file) const {
  return (std::ranges::count(kTextFiles, file) > 0 ? text_path_ : path_) / file;
}

void ModelFolder::add(const char* file) try {
  stamps_.add(path_of(file));
  const std::optional<std::string> content = read_file(path_of(file));
  hashes_[file] = content ? hash_bytes(*content).low : kAbsent;
} catch (const Error& error) {
  throw ModelError(error.what());
}

void ModelFolder::check_has_hashes(const Hashes& expected) const {
  for (const auto& [file, hash] : hashes_) {
    if (hash == expected.at(file)) continue;
    fail<ModelError>(
        "{} is not the file that was checked: it has changed, or hosts have different "
        "copies",
        path_of(file).string());
  }
}

}  // namespace lockstep::weights
