#pragma once

#include <map>

#include "program/dense_product.h"
#include "runtime/mapping.h"

namespace lockstep::gpu {

/// Finds the fastest way to run each product, at each padded number of rows.
///
/// The library is checked and never trusted. An algorithm is admitted only for an exact problem on
/// which it gave our own kernel's bits, on values of widely varying exponents. So it changes the
/// speed and never the result, and ranks need not choose alike.
class Tuner {
 public:
  explicit Tuner(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  /// Tries what it has not yet tried, in memory that it borrows meanwhile. Without a library or
  /// that memory it does nothing.
  void prepare(const DenseProduct::Shape& shape, int max_rows);
  /// Makes a guess for what was not prepared.
  DenseProduct::Method method(const DenseProduct& product, int rows) const;

 private:
  std::shared_ptr<Stream> stream_;
  std::map<std::pair<DenseProduct::Shape, int>, DenseProduct::Method> methods_;
};

/// Takes about a second.
Roofline measure_device(const std::shared_ptr<Stream>& stream);

}  // namespace lockstep::gpu
