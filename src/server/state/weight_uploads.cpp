#include "server/state/weight_uploads.h"

#include <utility>

#include "base/error.h"
#include "base/os/log.h"
#include "protocol/requests/http_error.h"

namespace lockstep::server {

int WeightUploads::put(const UploadPart& part) {
  part.update_id ? check_joins(part) : check_begins(part);
  try {
    if (part.read) {
      SafetensorsReader reader(part.read);
      write(part, reader);
    } else if (!update_) {
      fail<InvalidArgument>("the body is empty, and there is no update_id to commit");
    }
    if (!part.has_more) {
      update_->commit();
      update_.reset();
      last_end_ = "it was committed";
    }
  } catch (const std::exception&) {
    abandon("one of its uploads failed");
    throw;
  }
  is_joined_by_id_ = part.update_id.has_value();
  deadline_ = Deadline::after(idle_limit_);
  return id_;
}

void WeightUploads::abandon(const std::string& cause) {
  if (!update_) return;
  log::warning("weight update {} was abandoned: {}", id_, cause);
  update_->abandon(cause);
  update_.reset();
  last_end_ = cause;
}

void WeightUploads::displace(const std::string& cause) {
  if (update_ && !is_joined_by_id_) may_have_stray_part_ = true;
  abandon(cause);
}

void WeightUploads::check_joins(const UploadPart& part) const {
  if (part.begins) fail<InvalidArgument>("give either begin or update_id");
  if (*part.update_id == id_ && update_) return;
  throw protocol::HttpError(
      protocol::Status::kConflict, "weight update {} is not open: {}", *part.update_id,
      *part.update_id == id_ ? last_end_ : "another has begun, or it never did");
}

// A sender that leaves out the id has waited for its own update to end.
void WeightUploads::check_begins(const UploadPart& part) {
  check_invariant(!update_, "senders take turns");
  if (part.begins || !std::exchange(may_have_stray_part_, false)) return;
  throw protocol::HttpError(
      protocol::Status::kConflict,
      "this may be the rest of a weight update that was abandoned; give each part after "
      "the first its update_id, or add begin=1 if this is the first");
}

// The update begins only once the header is known to be one, since it may abort requests.
void WeightUploads::write(const UploadPart& part, SafetensorsReader& reader) {
  if (!update_) {
    update_ = engine_.begin_update(part.options);
    ++id_;
  }
  update_->put(reader.outline());
  while (const std::optional<NamedTensor> shard = reader.next()) update_->put({&*shard, 1});
}

}  // namespace lockstep::server
