#pragma once

#include "lockstep/export.h"
#include "lockstep/plugin/program.h"

namespace lockstep {

/// A file in memory that several ranks of one host have open. It starts empty.
struct SharedFile {
  int descriptor = -1;  ///< Open only during the call that it is passed to.
  int place = 0;        ///< Of this rank among the sharers.
  int sharers = 1;
};

/// A Platform in host memory may derive from this too. The replicas on one host then hold one copy
/// of the weights between them.
class LOCKSTEP_API MemorySharing {
 public:
  virtual ~MemorySharing() = default;

  /// Whether this process can. If not, its rank keeps a copy of its own.
  virtual bool can_share() const = 0;
  /// Puts the file behind a buffer of which nothing is committed yet. All sharers pass buffers of
  /// one size. They commit and decommit them together, and meet before any goes on. So each may do
  /// its part of a commit, and a decommit empties the file.
  virtual void share(Buffer buffer, const SharedFile& file) = 0;
};

}  // namespace lockstep
