#pragma once

#include "runtime/mapping.h"

namespace lockstep::gpu {

/// Copies and reads tensors wherever they lie: on the host, on this device or on another.
class TensorIo {
 public:
  explicit TensorIo(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  Device device() const { return {Device::kCuda, stream_->driver().properties().index}; }
  bool is_here(const TensorView& view) const;
  /// A row-major view of this device's memory.
  TensorView view_of(const void* data, Dtype dtype, const Shape& shape) const;

  /// Converts as convert() does. It waits only if `to` is on the host.
  void copy(const TensorView& from, const TensorView& to, bool rounds = false);
  Inspection inspect(const TensorView& values, Dtype dtype, const FingerprintKeys& keys);
  void free_staging() { staging_.reset(); }

 private:
  /// Good until the next call, for work that is queued before it.
  std::byte* staging(size_t bytes);
  TensorView bring(const TensorView& view, std::byte* place);

  std::shared_ptr<Stream> stream_;
  std::unique_ptr<Mapping> staging_;
};

}  // namespace lockstep::gpu
