#include "server/weight_uploads.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/protocol/http_error.h"

namespace lockstep::server {
namespace {

// Then it is from a trainer that died between its parts, and has started over.
bool repeats(const std::vector<NamedTensor>& outline, const std::set<std::string>& names) {
  const auto is_sent = [&](const NamedTensor& tensor) { return names.contains(tensor.name); };
  return std::ranges::count_if(outline, is_sent) == std::ssize(names);
}

}  // namespace

int WeightUploads::put(const UploadPart& part) {
  check_joins(part);
  if (part.begins) displace("another upload began");
  try {
    if (part.read) {
      SafetensorsReader reader(part.read);
      write(part, reader);
    } else if (!update_) {
      fail<InvalidArgument>("the body is empty, and no update is open to commit");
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
  if (update_ && !is_joined_by_id_) displaced_names_ = names_;
  abandon(cause);
}

void WeightUploads::check_joins(const UploadPart& part) const {
  if (!part.update_id) return;
  if (part.begins) fail<InvalidArgument>("give either begin or update_id");
  if (*part.update_id == id_ && update_) return;
  throw HttpError(Status::kConflict, "weight update {} is not open: {}", *part.update_id,
                  *part.update_id == id_ ? last_end_ : "another has begun, or it never did");
}

void WeightUploads::check_unnamed_part(const std::vector<NamedTensor>& outline) {
  if (update_) {
    if (repeats(outline, names_)) displace("its tensors are being sent again");
    return;
  }
  if (repeats(outline, std::exchange(displaced_names_, {}))) return;
  throw HttpError(Status::kConflict,
                  "this may be the rest of a weight update that was abandoned; send that one from "
                  "its start, or add begin=1");
}

// The update begins only once the header is known to be one, since it may abort requests.
void WeightUploads::write(const UploadPart& part, SafetensorsReader& reader) {
  const std::vector<NamedTensor> outline = reader.outline();
  if (!part.update_id && !part.begins) check_unnamed_part(outline);
  if (!update_) {
    update_ = engine_.begin_update(part.options);
    ++id_;
    names_.clear();
  }
  for (const NamedTensor& tensor : outline) names_.insert(tensor.name);
  update_->put(outline);
  while (const std::optional<NamedTensor> shard = reader.next()) update_->put({&*shard, 1});
}

}  // namespace lockstep::server
