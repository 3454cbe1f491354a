#pragma once

#include <gtest/gtest.h>

#include <random>

#include "runtime/mapping.h"

namespace lockstep::gpu {

/// The devices that the kernels' tests run on: the GPU, or else the emulator in both its schedules
/// and without Hopper's primitives.
std::vector<std::string> tested_devices();
std::unique_ptr<Driver> open_tested_device(const std::string& name);

/// A stream, and arrays in its device's memory that last as long.
class Bench {
 public:
  explicit Bench(std::unique_ptr<Driver> driver)
      : stream_(std::make_shared<Stream>(std::move(driver))) {}

  const std::shared_ptr<Stream>& stream() const { return stream_; }
  Driver& driver() const { return stream_->driver(); }

  template <typename T>
  T* upload(const std::vector<T>& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    std::byte* start = arrays_.emplace_back(Mapping::allocate(stream_, bytes.size()))->data();
    stream_->upload(start, bytes);
    return reinterpret_cast<T*>(start);
  }

  /// Full of NaN.
  std::byte* poisoned(size_t bytes) { return upload(std::vector(bytes, std::byte{0xff})); }

  template <typename T>
  std::vector<T> download(const void* start, size_t count) {
    std::vector<T> values(count);
    stream_->download(std::as_writable_bytes(std::span(values)),
                      static_cast<const std::byte*>(start));
    return values;
  }

 private:
  std::shared_ptr<Stream> stream_;
  std::vector<std::unique_ptr<Mapping>> arrays_;
};

/// Padded rows of either sign, whose exponents vary by `spread`. The padding is NaN.
inline std::vector<Bf16> random_rows(int rows, int width, int spread, uint32_t seed) {
  std::minstd_rand random(seed);
  std::vector<Bf16> values(static_cast<size_t>(rows) * padded(width), 0xffff);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = static_cast<uint32_t>(random());
    if (static_cast<int>(i % padded(width)) < width)
      values[i] = (bits >> 4 & 0x807f) | (127 - (bits >> 20) % spread) << 7;
  }
  return values;
}

}  // namespace lockstep::gpu
