#include "worker/update/weight_digest.h"

#include <algorithm>

#include "weights/table/inspection.h"
#include "worker/peers/agreement.h"
#include "worker/peers/messages.h"

namespace lockstep::worker {

using weights::TensorPart;

std::string StoredWeights::digest(int first_holder) {
  const std::vector<TensorPart> wholes = table_.tensors();
  const std::vector<uint64_t> sums = fingerprints(first_holder);
  weights::Digest digest;
  for (size_t i = 0; i < wholes.size(); ++i) {
    if (!ledger_.is_missing(wholes[i].name)) digest.add(wholes[i].name, wholes[i].shape, sums[i]);
  }
  return std::move(digest).finish(table_.rules(), table_.precision());
}

std::vector<uint64_t> StoredWeights::fingerprints(int first_holder, std::optional<size_t> only) {
  std::vector<TensorPart> shares;
  size_t own_start = 0;
  const auto tables = all_gather_value(holders_, table_.parts());
  for (int turn = 0; turn < holders_.size(); ++turn) {
    const int rank = (first_holder + turn) % holders_.size();
    if (rank == holders_.rank()) own_start = shares.size();
    shares.insert(shares.end(), tables[rank].begin(), tables[rank].end());
  }

  const std::vector<TensorPart> wholes = table_.tensors();
  std::vector<uint64_t> own(wholes.size());
  for (const weights::Copy& copy : weights::plan_copies(wholes, shares).copies) {
    const size_t part = copy.offer - own_start;
    if (part < table_.parts().size() && only.value_or(copy.need) == copy.need)
      own[copy.need] += fingerprint(part, copy.box);
  }
  std::vector<uint64_t> sums(wholes.size());
  for (const std::vector<uint64_t>& some : all_gather_value(holders_, own))
    std::ranges::transform(sums, some, sums.begin(), std::plus());
  return sums;
}

uint64_t StoredWeights::fingerprint(size_t part, const Box& box) {
  const Dtype stored = table_.weight(part).dtype;
  const Dtype dtype = stored == Dtype::kI8 ? Dtype::kF32 : stored;
  uint64_t sum = 0;
  for (const Box& slab : weights::cut_into_slabs(box)) {
    const comm::Tensor values = comm::Tensor::empty(dtype, slab.extent);
    io_.read(part, slab, values);
    sum += weights::stored_fingerprint(values, slab.offset, dtype);
  }
  return sum;
}

}  // namespace lockstep::worker
