#pragma once

#include <optional>
#include <string>

#include "base/deadline.h"
#include "lockstep/engine.h"

namespace lockstep::server {

/// The arguments of one PUT /weights.
struct UploadPart {
  bool begins = false;           ///< Its sender says that it is the first of its update.
  bool has_more = false;         ///< The update stays open.
  std::optional<int> update_id;  ///< It joins this update, or is refused. Without one it begins.
  ControlOptions options;
  SafetensorsReader::Read read;  ///< Empty if there is no body.
};

/// The weight update that one or more uploads make up. It is the control thread's; the event loop
/// may look at it while that is idle.
class WeightUploads {
 public:
  WeightUploads(Engine& engine, double idle_seconds) : engine_(engine), idle_limit_(idle_seconds) {}

  /// A part without an id must wait until no update is open. Returns the update's id. If it throws,
  /// the update that it joined is over.
  int put(const UploadPart& part);
  /// Ends the update for a cause that its sender knows of.
  void abandon(const std::string& cause);
  /// Ends it for a cause that the sender doesn't know of. The sender may still send its next part,
  /// which must not be taken for a whole new update.
  void displace(const std::string& cause);

  bool is_open() const { return update_.has_value(); }
  int id() const { return id_; }
  /// Requests wait for an open update, so a trainer that died must not leave one for ever.
  bool has_expired() const { return is_open() && deadline_.passed(); }

 private:
  void check_joins(const UploadPart& part) const;
  void check_begins(const UploadPart& part);
  void write(const UploadPart& part, SafetensorsReader& reader);

  Engine& engine_;
  const std::chrono::duration<double> idle_limit_;
  std::optional<WeightUpdate> update_;
  int id_ = 0;
  bool is_joined_by_id_ = false;
  bool may_have_stray_part_ = false;
  Deadline deadline_ = Deadline::never();
  std::string last_end_;
};

}  // namespace lockstep::server
