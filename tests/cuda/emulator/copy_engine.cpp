#include "cuda/emulator/copy_engine.h"

#include <cstring>

namespace lockstep::gpu::emulator {
namespace {

constexpr int kBoxLineBytes = kPanelWidth * sizeof(Bf16);

BoxedArray decode(const BoxMap& map) {
  BoxedArray array;
  std::memcpy(static_cast<void*>(&array), map.opaque, sizeof array);
  return array;
}

}  // namespace

BoxMap encode_map(const BoxedArray& array) {
  const auto ends = std::bit_cast<uintptr_t>(array.start) | array.line_bytes | array.layer_bytes;
  if (ends % 16 != 0 || array.columns % 8 != 0 || array.lines < 1 || array.layers < 1 ||
      greater(array.box_lines, array.box_layers) > 256) {
    throw EngineError("the copy engine does not take this array");
  }
  BoxMap map;
  std::memcpy(map.opaque, &array, sizeof array);
  return map;
}

int BoxCopy::bytes() const {
  const BoxedArray array = decode(map);
  return array.box_lines * array.box_layers * kBoxLineBytes;
}

int BoxCopy::run() const {
  const BoxedArray array = decode(map);
  int read = 0;
  std::memset(to, 0, bytes());
  for (int i = 0; i < array.box_lines * array.box_layers; ++i) {
    const int64_t y = line + i % array.box_lines;
    const int64_t z = layer + i / array.box_lines;
    if (y < 0 || y >= array.lines || z < 0 || z >= array.layers) continue;
    const std::byte* from = reinterpret_cast<const std::byte*>(array.start + column) +
                            y * array.line_bytes + z * array.layer_bytes;
    const int inside =
        lesser<int64_t>(greater<int64_t>(2 * (array.columns - column), 0), kBoxLineBytes);
    for (int at = 0; at < inside; at += 16)
      std::memcpy(permuted(to + i * kBoxLineBytes + at), from + at, 16);
    read += inside;
  }
  return read;
}

CopyEngine::Phase& CopyEngine::current(const void* barrier) {
  const auto found = phases_.find(barrier);
  if (found == phases_.end()) throw EngineError("a barrier is used before it is made");
  Phase& phase = found->second;
  if (phase.missing_arrivals > 0 || phase.missing_bytes != 0) return phase;
  for (const BoxCopy& copy : phase.copies) copied_bytes_ += copy.run();
  return phase = {phase.arrivals, phase.arrivals, 0, phase.parity ^ 1};
}

void CopyEngine::arrive(const void* barrier, int expected_bytes) {
  Phase& phase = current(barrier);
  if (phase.missing_arrivals-- == 0) throw EngineError("a barrier has had too many arrivals");
  phase.missing_bytes += expected_bytes;
}

void CopyEngine::start(const BoxCopy& copy, const void* barrier) {
  Phase& phase = current(barrier);
  phase.missing_bytes -= copy.bytes();
  phase.copies.push_back(copy);
}

void CopyEngine::end_block() {
  for (const auto& [barrier, phase] : std::exchange(phases_, {}))
    if (!phase.copies.empty()) throw EngineError("a block ends before its boxes have arrived");
}

}  // namespace lockstep::gpu::emulator
