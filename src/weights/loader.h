#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "weights/weight_table.h"

namespace lockstep::weights {

/// Whole tensors that can be read a few rows at a time.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual const std::vector<TensorPart>& offers() const = 0;
  /// `count` entries of an offer's first axis, valid until the next call.
  virtual TensorView read_rows(size_t offer, int64_t first, int64_t count) = 0;
};

/// Throws ModelError if the checkpoint is damaged, or holds differing copies of a tied tensor.
std::unique_ptr<WeightSource> open_checkpoint(const std::filesystem::path& folder,
                                              const WeightTable& table);

/// Random values that depend on a tensor's name and shape alone.
std::unique_ptr<WeightSource> make_dummy_source(const WeightTable& table);

/// Fills the table's weights, reading only this rank's share. Throws ModelError before the first
/// write unless the source has exactly the model's tensors. `poll` is called often, and may throw.
void load_weights(const WeightTable& table, WeightSource& source, Platform& platform,
                  const std::function<void()>& poll);

/// How many rows of a tensor to read at a time.
int64_t rows_per_read(const Shape& shape);

}  // namespace lockstep::weights
