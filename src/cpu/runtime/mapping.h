#pragma once

#include <cstddef>
#include <optional>

#include "lockstep/plugin/sharing.h"

namespace lockstep::cpu {

class ThreadTeam;

/// Anonymous addresses, backed by huge pages where the system allows. They fault until committed,
/// and take memory only once touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  void commit(size_t offset, size_t bytes);
  void decommit();

  /// These two are MemorySharing's.
  static bool can_share();
  void share(const SharedFile& file);
  /// After a commit of shared memory, takes this sharer's part of it in huge pages.
  void populate(size_t offset, size_t bytes, ThreadTeam& team);

 private:
  void advise();

  size_t size_;
  void* reservation_;
  std::byte* data_;
  std::optional<SharedFile> shared_;
};

}  // namespace lockstep::cpu
