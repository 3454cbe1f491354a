#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include "weights/hub/http.h"
#include "weights/hub/hub.h"
#include "weights/hub/hub_cache.h"

namespace lockstep::weights {

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;
  int64_t size = 0;
};

/// The hub's protocol for one model, with retries. Throws NetworkError once the retries are spent,
/// and ModelError for a refusal.
class HubClient {
 public:
  HubClient(std::string repo, const HubSettings& settings);

  /// What a revision stands for, for the price of one request. `file` is one that it must have.
  std::string find_commit(const std::string& revision, const std::string& file, bool retry);
  /// Nothing if the commit has no such file.
  std::optional<RemoteFile> describe(const std::string& commit, const std::string& file);
  /// Completes `blob`, and checks its size and hash.
  void download(const RemoteFile& file, PartialBlob& blob);

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  HttpResponse with_retries(int attempts, const std::function<HttpResponse()>& request);
  bool is_unlisted(const std::string& commit, const std::string& file);
  void download_rest(const RemoteFile& file, PartialBlob& blob);
  void check_status(const HttpResponse& response);
  void wait_to_retry(int failures, const NetworkError& error);

  std::string repo_;
  HubSettings settings_;
  HttpClient http_;
  std::chrono::seconds asked_wait_{0};            // By the last refusal.
  std::optional<std::set<std::string>> listing_;  // Of the one commit that is asked about.
};

}  // namespace lockstep::weights
