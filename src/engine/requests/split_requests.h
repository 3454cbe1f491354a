#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "lockstep/request.h"

namespace lockstep::engine {

/// The requests some of whose samples have moved. The samples that move together are a *part*,
/// which a replica runs as a request with an id of its own. Those that have never moved are a part
/// under the request's id.
class SplitRequests {
 public:
  /// Returns the id of a new part, of samples that leave `part`.
  RequestId split(RequestId part, bool is_stream);
  /// The unfinished parts of a request. If it has never been split, that is the request itself.
  std::vector<RequestId> parts_of(RequestId request) const;
  RequestId request_of(RequestId part) const;
  /// Takes an output of a part. Returns what the request's caller gets now, if anything.
  std::optional<RequestOutput> join(RequestOutput piece);

 private:
  struct Split {
    bool is_stream = false;
    std::vector<RequestId> parts;
    RequestOutput undelivered;
    std::string error;  // Of the first part that has failed.
  };

  std::unordered_map<RequestId, Split> splits_;
  std::unordered_map<RequestId, RequestId> requests_;  // By part, for those that have moved.
  RequestId next_part_ = RequestId{1} << 63;
};

}  // namespace lockstep::engine
