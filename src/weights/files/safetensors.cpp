#include "weights/files/safetensors.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/json/json.h"

namespace lockstep::weights {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

Dtype parse_dtype(const Json& json) {
  constexpr std::pair<std::string_view, Dtype> kDtypes[] =
      {
          {"BF16", Dtype::kBF16}, {"F16", Dtype::kF16}, {"F32", Dtype::kF32},
          {"F64", Dtype::kF64},   {"I8", Dtype::kI8},   {"U8", Dtype::kU8},
          {"I32", Dtype::kI32},   {"I64", Dtype::kI64}, {"F8_E4M3", Dtype::kF8},
          {"F8_E8M0", Dtype::kU8}};  // The last is an exponent's byte, as MXFP4's scales are.
  for (const auto& [name, dtype] : kDtypes) {
    if (name == json.as_string()) return dtype;
  }
  fail<InvalidArgument>("the dtype {} is not supported; weights must be BF16, F16, F32 or F8_E4M3",
                        json.excerpt());
}

std::vector<int64_t> parse_sizes(const Json& entry, std::string_view key) {
  std::vector<int64_t> sizes;
  for (const Json& item : entry.at(key).as_array()) {
    sizes.push_back(item.as_int());
    if (sizes.back() < 0) fail<InvalidArgument>("{} holds {}", key, sizes.back());
  }
  return sizes;
}

int64_t byte_count(Dtype dtype, const Shape& shape) {
  // Zeros are passed over, so that no product of extents overflows, even in an empty tensor.
  auto bytes = static_cast<int64_t>(size_of(dtype));
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      fail<InvalidArgument>("the shape {} is too large", to_string(shape));
    }
  }
  return shape.numel() == 0 ? 0 : bytes;
}

HeaderEntry parse_entry(const std::string& name, const Json& json) try {
  const Dtype dtype = parse_dtype(json.at("dtype"));
  const Shape shape(parse_sizes(json, "shape"));
  const std::vector<int64_t> offsets = parse_sizes(json, "data_offsets");
  if (offsets.size() != 2) fail<InvalidArgument>("data_offsets must hold two numbers");
  const int64_t bytes = byte_count(dtype, shape);
  if (offsets[1] - offsets[0] != bytes) {
    fail<InvalidArgument>("{} {} takes {} bytes, but data_offsets is [{}, {}]", to_string(dtype),
                          to_string(shape), bytes, offsets[0], offsets[1]);
  }
  return {name, dtype, shape, offsets[0], offsets[1]};
} catch (const InvalidArgument& error) {
  fail<InvalidArgument>("tensor {}: {}", name, error.what());
}

}  // namespace

bool stays_in_folder(const std::string& file) {
  const std::filesystem::path path(file);
  return !file.empty() && file.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

int64_t parse_header_length(std::string_view prefix) {
  if (prefix.size() < kHeaderPrefixBytes) {
    fail<InvalidArgument>("truncated: {} bytes cannot hold a header", prefix.size());
  }
  uint64_t length = 0;
  for (int i = 0; i < kHeaderPrefixBytes; ++i) {
    length |= uint64_t{static_cast<uint8_t>(prefix[i])} << (8 * i);
  }
  if (length > kMaxHeaderBytes) {
    fail<InvalidArgument>("not in safetensors format: the header would take {} bytes", length);
  }
  return static_cast<int64_t>(length);
}

SafetensorsHeader parse_header(std::string_view json) {
  const Json root = Json::parse(json);
  SafetensorsHeader header;
  std::set<std::string_view> names;
  for (const auto& [name, entry] : root.as_object()) {
    if (name == "__metadata__") continue;
    if (!names.insert(name).second) fail<InvalidArgument>("tensor {} is listed twice", name);
    header.entries.push_back(parse_entry(name, entry));
  }
  std::ranges::stable_sort(header.entries, {},
                           [](const HeaderEntry& e) { return std::pair(e.begin, e.end); });
  for (const HeaderEntry& entry : header.entries) {
    if (entry.begin != header.data_bytes) {
      fail<InvalidArgument>("tensor {} {}: it starts at byte {}, not {}", entry.name,
                            entry.begin < header.data_bytes ? "overlaps another" : "leaves a gap",
                            entry.begin, header.data_bytes);
    }
    header.data_bytes = entry.end;
  }
  return header;
}

std::map<std::string, std::string> parse_shard_index(std::string_view json) {
  const Json root = Json::parse(json);
  std::map<std::string, std::string> shards;
  for (const auto& [name, shard] : root.at("weight_map").as_object()) {
    if (!stays_in_folder(shard.as_string())) {
      fail<InvalidArgument>("the shard {} lies outside the model's folder", shard.excerpt());
    }
    if (!shards.emplace(name, shard.as_string()).second) {
      fail<InvalidArgument>("tensor {} is listed twice", name);
    }
  }
  return shards;
}

}  // namespace lockstep::weights
