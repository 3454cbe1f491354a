#pragma once

#include "lockstep/comm/group.h"
#include "lockstep/plugin/platform.h"

namespace lockstep::worker {

/// Moves a rank's share of a layers::Handover between the stages. On a device's backend its calls
/// are only queued. Otherwise they wait for the other stage.
class StageLink {
 public:
  /// `stages` has one rank of each. It starts asleep.
  StageLink(Platform& platform, comm::Group& stages, int64_t max_rows, int64_t width)
      : platform_(platform), stages_(stages), shape_{max_rows, width} {}

  /// From the stage before, and to the stage after.
  void receive(Location destination, int64_t rows);
  void send(Location source, int64_t rows);

  /// Before its group is suspended, and after that has resumed.
  void sleep() { staging_ = {}; }
  void wake();

 private:
  Platform& platform_;
  comm::Group& stages_;
  Shape shape_;
  comm::Tensor staging_;  // A backend cannot be given a platform's Location.
};

}  // namespace lockstep::worker
