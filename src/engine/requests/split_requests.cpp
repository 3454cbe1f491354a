#include "engine/requests/split_requests.h"

#include <utility>

namespace lockstep::engine {

RequestId SplitRequests::split(RequestId part, bool is_stream) {
  const RequestId request = request_of(part);
  Split& split = splits_.try_emplace(request, Split{is_stream, {request}}).first->second;
  split.parts.push_back(next_part_);
  requests_.emplace(next_part_, request);
  return next_part_++;
}

std::vector<RequestId> SplitRequests::parts_of(RequestId request) const {
  const auto found = splits_.find(request);
  return found != splits_.end() ? found->second.parts : std::vector{request};
}

RequestId SplitRequests::request_of(RequestId part) const {
  const auto found = requests_.find(part);
  return found != requests_.end() ? found->second : part;
}

std::optional<RequestOutput> SplitRequests::join(RequestOutput piece) {
  const RequestId request = request_of(piece.id);
  const auto found = splits_.find(request);
  if (found == splits_.end()) return piece;
  Split& split = found->second;
  if (piece.status != RequestStatus::kRunning) {
    std::erase(split.parts, piece.id);
    requests_.erase(piece.id);
  }
  if (split.error.empty()) split.error = piece.error;
  split.undelivered.append(std::move(piece));
  const bool is_last = split.parts.empty();
  if (!is_last && (!split.is_stream || split.undelivered.outputs.empty())) return std::nullopt;

  RequestOutput output = std::exchange(split.undelivered, {});
  output.id = request;
  output.error = is_last ? split.error : "";
  output.status = !is_last               ? RequestStatus::kRunning
                  : output.error.empty() ? RequestStatus::kFinished
                                         : RequestStatus::kFailed;
  if (is_last) splits_.erase(found);
  return output;
}

}  // namespace lockstep::engine
