#include "worker/update/agreed_checkpoint.h"

#include <algorithm>

#include "base/hash.h"
#include "worker/peers/agreement.h"

namespace lockstep::worker {

AgreedCheckpoint::AgreedCheckpoint(comm::Group& group, const std::string& folder,
                                   const Reader& reader) {
  run_together(group, [&] {
    source_ = weights::make_checkpoint_source(files_.emplace(folder), reader.table);
    files_->stamps().check_unchanged();  // Saves reading a file that is still being written.
  });
  compare_copies(group, reader);
}

// Ranks that have opened the very same files need read nothing. If there are several copies, as on
// several hosts, the ranks of each share the reading of all its values.
void AgreedCheckpoint::compare_copies(comm::Group& group, const Reader& reader) const {
  const uint64_t own = hash_combine(files_->identity(), reader.host);
  const std::vector<uint64_t> copies = all_gather_value(group, own);
  const auto readers = static_cast<int>(std::ranges::count(copies, own));
  if (readers == group.size()) return;

  std::vector<uint64_t> share;
  run_together(group, [&] {
    const auto place = std::count(copies.begin(), copies.begin() + group.rank(), own);
    share = weights::fingerprint_share(reader.table, *source_, reader.platform,
                                       static_cast<int>(place), readers, reader.poll);
    files_->stamps().check_unchanged();
  });
  const std::vector<std::vector<uint64_t>> shares = all_gather_value(group, share);
  std::map<uint64_t, std::vector<uint64_t>> sums;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::vector<uint64_t>& sum = sums.try_emplace(copies[rank], share.size()).first->second;
    std::ranges::transform(sum, shares[rank], sum.begin(), std::plus());
  }

  const std::vector<uint64_t>& first = sums.at(copies[0]);
  for (int rank = 1; rank < group.size(); ++rank) {
    const auto difference = std::ranges::mismatch(first, sums.at(copies[rank])).in1;
    if (difference == first.end()) continue;
    fail<InvalidArgument>(
        "the ranks disagree on the checkpoint: {} differs between ranks {} and {}",
        reader.table.tensors()[difference - first.begin()].name, group.ranks()[0],
        group.ranks()[rank]);
  }
}

}  // namespace lockstep::worker
