#pragma once

#include <map>
#include <string>

#include "lockstep/weights.h"
#include "weights/copy_plan.h"

/// Reading a tensor's values as an engine would hold them: rounded to its compute dtype.
namespace lockstep::weights {

/// "auto", "bfloat16" or "float32". Throws InvalidArgument for another name.
Dtype parse_compute_dtype(std::string_view name);

/// Its canonical name and its box. Throws InvalidArgument unless it is a well-formed float tensor.
TensorPart describe(const NamedTensor& tensor);

struct Inspection {
  bool is_finite = true;
  /// Of the values and their places. Those of a tensor's parts add up to the whole's, however it is
  /// cut. It is made against accidents, not forgery.
  uint64_t fingerprint = 0;
};

/// One pass over the values, which start at `offset` in their tensor.
Inspection inspect(const TensorView& values, const Shape& offset, Dtype dtype,
                   bool wants_fingerprint);

/// Adds fingerprints up to the digest of a model.
class Digest {
 public:
  void add(const std::string& name, const Shape& shape, uint64_t fingerprint);
  /// A head that equals the embedding doesn't count, so tying makes no difference.
  std::string finish(Dtype dtype) &&;

 private:
  struct Entry {
    Shape shape;
    uint64_t fingerprint = 0;

    bool operator==(const Entry&) const = default;
  };

  std::map<std::string, Entry> tensors_;
};

}  // namespace lockstep::weights
