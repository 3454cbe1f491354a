#pragma once

#include "kernels/coding.h"
#include "runtime/tensor_io.h"

namespace lockstep::gpu {

/// Platform's calls that write and read coded weights. Values pass through bfloat16 on the device.
class CodedIo {
 public:
  CodedIo(std::shared_ptr<Stream> stream, TensorIo& io) : stream_(std::move(stream)), io_(io) {}

  void write(const CodedMatrix& matrix, const Box& box, const TensorView& values);
  void write_codes(const CodedMatrix& matrix, const Box& box, const CodedValues& coded);
  void read(const CodedMatrix& matrix, const Box& box, const TensorView& values);
  void free_staging() { staging_.reset(); }

 private:
  /// Good until the next call, for work that is queued before it.
  TensorView staging(const Shape& shape);
  void copy_rows(const TensorView& from, uint8_t* to, int stride);

  std::shared_ptr<Stream> stream_;
  TensorIo& io_;
  std::unique_ptr<Mapping> staging_;
};

}  // namespace lockstep::gpu
