#include "protocol/rows/input_row.h"

#include <fmt/core.h>

#include "base/hash.h"

namespace lockstep::protocol {

std::string InputRow::place() const {
  if (line == 0) return fmt::format("prompt {}", index + 1);
  return fmt::format("{} {}", format == InputFormat::kParquet ? "row" : "line", line);
}

uint64_t InputRow::digest() const {
  return hash_combine(hash_combine(hash_bytes(text + error).low, line), is_json());
}

}  // namespace lockstep::protocol
