// The input is read as a whole file, and as two sections: a header or shard index, and the data.
// Without the second form, nearly every change to a header would fail on its length.

#include "weights/files/safetensors.h"

#include <cstring>
#include <filesystem>

#include "base/wire.h"
#include "fuzz/target.h"
#include "lockstep/weights.h"

namespace lockstep::fuzz {
namespace {

using weights::HeaderEntry;
using weights::SafetensorsHeader;

/// Delivers `bytes` a few at a time, and then claims to deliver `padding` more.
struct Upload {
  size_t operator()(std::span<std::byte> buffer) {
    require(!buffer.empty(), "a read has room, since 0 would mean the end");
    if (bytes.empty()) {
      const size_t count = std::min(buffer.size(), padding);
      padding -= count;
      return count;
    }
    const size_t count = std::min({buffer.size(), bytes.size(), 1 + bytes.size() % 97});
    std::memcpy(buffer.data(), bytes.data(), count);
    bytes.remove_prefix(count);
    return count;
  }

  std::string_view bytes;
  size_t padding = 0;
};

void check_tiling(const SafetensorsHeader& header) {
  int64_t covered = 0;
  for (const HeaderEntry& entry : header.entries) {
    require(entry.begin == covered, "each tensor starts where the last one ends");
    covered += entry.shape.numel() * static_cast<int64_t>(size_of(entry.dtype));
    require(entry.end == covered, "each tensor has the bytes that its shape needs");
  }
  require(covered == header.data_bytes, "the tensors cover the data");
}

void check_outline(const SafetensorsReader& reader, const SafetensorsHeader& header) {
  const std::vector<NamedTensor> outline = reader.outline();
  require(outline.size() == header.entries.size(), "the outline lists every tensor");
  for (const NamedTensor& tensor : outline) {
    require(tensor.values.numel() == 0 || tensor.values.data != nullptr,
            "no shard of the outline has values without an address");
  }
}

/// Takes the shards of one tensor, and compares them with the start of `data`, as far as it goes.
void check_shards(SafetensorsReader& reader, const HeaderEntry& entry, std::string_view& data) {
  const bool is_scalar = entry.shape.ndim() == 0;
  int64_t rows = 0;
  int64_t bytes = 0;
  do {
    const std::optional<NamedTensor> piece = reader.next();
    require(piece && piece->name == entry.name && piece->values.dtype == entry.dtype &&
                piece->shard->whole == entry.shape,
            "tensors come in the header's order");
    require(is_scalar || piece->shard->offset[0] == rows, "shards follow each other");
    const std::string_view values(static_cast<const char*>(piece->values.data),
                                  piece->values.nbytes());
    const std::string_view sent = data.substr(0, values.size());
    require(values.starts_with(sent), "a shard holds the bytes that were sent");
    data.remove_prefix(sent.size());
    rows += is_scalar ? 1 : piece->values.shape[0];
    bytes += std::ssize(values);
  } while (!is_scalar && rows < entry.shape[0]);
  require(bytes == entry.end - entry.begin, "the shards add up to the tensor");
}

void check_stream(std::string_view json, const SafetensorsHeader& header, std::string_view data) {
  // An input without data stands for one with enough, so that it can fill several shards.
  constexpr int64_t kMaxPadding = 40 << 20;
  const int64_t padding = data.empty() ? std::min(header.data_bytes, kMaxPadding) : 0;
  const bool is_whole = std::ssize(data) + padding == header.data_bytes;
  const std::string file = wire::encode(std::string(json)).append(data);
  const auto accepted = unless_refused<InvalidArgument>([&] {
    SafetensorsReader reader(Upload{file, static_cast<size_t>(padding)});
    check_outline(reader, header);
    for (const HeaderEntry& entry : header.entries) check_shards(reader, entry, data);
    return !reader.next();
  });
  require(accepted.value_or(false) == is_whole, "a stream is accepted just if its length is right");
}

void check_index(std::string_view json) {
  const auto index =
      unless_refused<InvalidArgument>([&] { return weights::parse_shard_index(json); });
  if (!index) return;
  for (const auto& [tensor, shard] : *index) {
    const auto path = (std::filesystem::path("/model") / shard.c_str()).lexically_normal();
    require(path.string().starts_with("/model/"), "no shard lies outside the folder");
  }
}

void check_whole_file(std::string_view file) {
  const auto bytes = unless_refused<InvalidArgument>([&] {
    SafetensorsReader reader(Upload{file});
    size_t total = weights::kHeaderPrefixBytes + weights::parse_header_length(file);
    while (const std::optional<NamedTensor> piece = reader.next()) total += piece->values.nbytes();
    return total;
  });
  require(!bytes || *bytes == file.size(), "every byte of an accepted file is accounted for");
}

void check_safetensors(std::string_view input) {
  check_whole_file(input);
  const auto [json, data] = sections<2>(input);
  const auto header = unless_refused<InvalidArgument>([&] { return weights::parse_header(json); });
  if (!header) return check_index(json);
  check_tiling(*header);
  check_stream(json, *header, data);
}

}  // namespace
}  // namespace lockstep::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::check_safetensors(lockstep::fuzz::as_text(data, size));
  return 0;
}
