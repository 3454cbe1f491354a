#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "weights/table/weight_io.h"

namespace lockstep::weights {

class Checkpoint;

/// One thread's room for the rows that it reads.
class Staging {
 public:
  /// Valid until the next call. It never shrinks, since growing again would clear the bytes.
  std::span<std::byte> take(size_t bytes) {
    if (bytes > bytes_.size()) bytes_.resize(bytes);
    return {bytes_.data(), bytes};
  }

  std::vector<float> scales;

 private:
  std::vector<std::byte> bytes_;
};

/// Whole tensors that can be read a few rows at a time, by several threads at once.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual const std::vector<TensorPart>& offers() const = 0;
  /// Puts `count` entries of an offer's first axis into `staging`.
  virtual TensorView read_rows(size_t offer, int64_t first, int64_t count,
                               Staging& staging) const = 0;

  /// An offer that has one is read with read_codes() instead, from a row that starts a block.
  virtual Coding coding(size_t /*offer*/) const { return Coding::kNone; }
  virtual CodedValues read_codes(size_t /*offer*/, int64_t /*first*/, int64_t /*count*/,
                                 Staging& /*staging*/) const {
    return {};
  }
};

/// The checkpoint must outlive it. Throws ModelError if that has differing copies of a tied tensor.
std::unique_ptr<WeightSource> make_checkpoint_source(const Checkpoint& checkpoint,
                                                     const WeightTable& table);

/// Random values that depend on a tensor's name and shape alone.
std::unique_ptr<WeightSource> make_dummy_source(const WeightTable& table);

/// One of the ranks that hold a copy of the weights between them.
struct Portion {
  int place = 0;
  int sharers = 1;
};

/// Reads this rank's share on the platform's loaders. Each calls `poll`, which may throw, and
/// writes a slab to `io`, unless that is null. Throws ModelError for the first NaN or infinity, and
/// before the first slab unless the source has exactly the model's tensors. Sharers divide the
/// table's parts among them.
void read_weights(const WeightTable& table, const WeightSource& source, Platform& platform,
                  WeightIo* io, const std::function<void()>& poll, Portion portion = {});

/// One of `readers` shares of the fingerprint of each of table.tensors(), as it would be stored.
/// The shares add up to that of every value. `poll` is called often, on several threads, and may
/// throw.
std::vector<uint64_t> fingerprint_share(const WeightTable& table, const WeightSource& source,
                                        Platform& platform, int reader, int readers,
                                        const std::function<void()>& poll);

/// Runs of rows that are small enough to be packed from the cache, or on a device large enough to
/// outweigh a launch. Those of a coded tensor end where its cells do.
std::vector<Box> cut_into_slabs(const Box& box, bool is_on_device = false, bool is_coded = false);

}  // namespace lockstep::weights
