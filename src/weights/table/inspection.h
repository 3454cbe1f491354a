#pragma once

#include <map>
#include <string>

#include "lockstep/plugin/platform.h"
#include "lockstep/weights.h"
#include "weights/table/copy_plan.h"
#include "weights/table/precision.h"

/// Reading a tensor's values as an engine would hold them: rounded to the dtype that it stores.
namespace lockstep::weights {

/// A tensor's canonical name and box. Throws InvalidArgument unless it is a well-formed float
/// tensor.
TensorPart describe(const NameRules& rules, const NamedTensor& tensor);
/// The same for a tensor of an update, which may also be the codes or scales of a matrix in FP8.
TensorPart describe_offer(const NameRules& rules, const NamedTensor& tensor);
bool is_fp8_offer(std::string_view name, Dtype dtype);

/// Of the bytes of a matrix on the host, whose rows are contiguous.
uint64_t hash_rows(const TensorView& matrix, uint64_t seed = 0);

/// One pass over host values, which start at `offset` in their tensor. For int8 it reads them as
/// bfloat16, which they pass through, so that it can take pieces of rows.
Inspection inspect(const TensorView& values, const Shape& offset, Dtype dtype,
                   bool wants_fingerprint);

/// The same for values on the platform's device.
Inspection inspect_on(Platform& platform, const TensorView& values, const Shape& offset,
                      Dtype dtype, bool wants_fingerprint);

/// The fingerprint of whole rows on the host, as an engine that stores them in that dtype reads
/// them back.
uint64_t stored_fingerprint(const TensorView& values, const Shape& offset, Dtype dtype);

/// The same for a whole matrix that it quantises in that coding. The platform is for one that lies
/// on its device.
uint64_t coded_fingerprint(const TensorView& values, Dtype dtype, Coding coding,
                           Platform* platform = nullptr);

/// Adds fingerprints up to the digest of a model.
class Digest {
 public:
  void add(const std::string& name, const Shape& shape, uint64_t fingerprint);
  /// A head that equals the embedding doesn't count, so tying makes no difference.
  std::string finish(const NameRules& rules, const Precision& precision) &&;

 private:
  struct Entry {
    Shape shape;
    uint64_t fingerprint = 0;

    bool operator==(const Entry&) const = default;
  };

  std::map<std::string, Entry> tensors_;
};

}  // namespace lockstep::weights
