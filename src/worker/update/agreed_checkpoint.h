#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm/group.h"
#include "weights/files/checkpoint.h"
#include "weights/load/loader.h"

namespace lockstep::worker {

/// A checkpoint that the members of a group open together. They throw the same error unless all
/// find the same values, since shares of different checkpoints would make a mixture.
class AgreedCheckpoint {
 public:
  struct Reader {
    int host = 0;  ///< Equal for the ranks of one host.
    Platform& platform;
    const weights::WeightTable& table;
    const std::function<void()>& poll;
  };

  AgreedCheckpoint(comm::Group& group, const std::string& folder, const Reader& reader);
  AgreedCheckpoint(const AgreedCheckpoint&) = delete;
  AgreedCheckpoint& operator=(const AgreedCheckpoint&) = delete;

  const weights::Checkpoint& files() const { return *files_; }
  const weights::WeightSource& source() const { return *source_; }

 private:
  void compare_copies(comm::Group& group, const Reader& reader) const;

  std::optional<weights::Checkpoint> files_;
  std::unique_ptr<weights::WeightSource> source_;
};

}  // namespace lockstep::worker
