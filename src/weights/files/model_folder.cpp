#include "weights/files/model_folder.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/os/file.h"

namespace lockstep::weights {

ModelFolder::ModelFolder(std::filesystem::path path) : path_(std::move(path)) {
  add(kConfigFile);
  add(kGenerationConfigFile);
  for (const char* file : kTextFiles) add(file);
  for (const char* file : kImageFiles) add(file);
}

void ModelFolder::add(const char* file) try {
  stamps_.add(path_ / file);
  const std::optional<std::string> content = read_file(path_ / file);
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
        (path_ / file).string());
  }
}

}  // namespace lockstep::weights
