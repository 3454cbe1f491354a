#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/tensor.h"

/// The safetensors format, without I/O: eight bytes that give a header's length, that header in
/// JSON, and the tensors' bytes. These functions take any input, and throw InvalidArgument.
namespace lockstep::weights {

inline constexpr int64_t kHeaderPrefixBytes = 8;

struct HeaderEntry {
  std::string name;
  Dtype dtype = Dtype::kF32;
  Shape shape;
  int64_t begin = 0;  ///< In bytes from the header's end.
  int64_t end = 0;
};

struct SafetensorsHeader {
  std::vector<HeaderEntry> entries;  ///< In file order. They cover the data exactly once.
  int64_t data_bytes = 0;
};

/// The header's length, from the first kHeaderPrefixBytes.
int64_t parse_header_length(std::string_view prefix);

SafetensorsHeader parse_header(std::string_view json);

/// Whether a file's name, as a model gives it, leads to a place in that model's folder.
bool stays_in_folder(const std::string& file);

/// The shard of each tensor, from model.safetensors.index.json. No shard leaves the folder.
std::map<std::string, std::string> parse_shard_index(std::string_view json);

}  // namespace lockstep::weights
