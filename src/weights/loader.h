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

using SlabConsumer = std::function<void(size_t part, const Box&, const TensorView&)>;

/// Reads this rank's share, and hands it over a slab at a time, with its box in the tensor. Throws
/// ModelError at the first NaN or infinity, and before the first slab unless the source has exactly
/// the model's tensors.
void read_weights(const WeightTable& table, WeightSource& source, const SlabConsumer& consume);

/// Tells checkpoints apart by the first and the last row of every tensor, as they would be stored.
/// Ranks that read shares from different checkpoints would serve a mixture.
uint64_t sample_fingerprint(const WeightTable& table, WeightSource& source);

/// Runs of rows that are small enough to be packed from the cache.
std::vector<Box> cut_into_slabs(const Box& box);

}  // namespace lockstep::weights
