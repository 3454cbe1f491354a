#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "weights/http.h"
#include "weights/hub.h"
#include "weights/hub_cache.h"

namespace lockstep::weights {

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;
  int64_t size = 0;
};

/// The hub's protocol for one model, with retries. It uses only the /resolve/ route, which mirrors
/// serve too. Throws NetworkError once the retries are spent, and ModelError for a refusal.
class HubClient {
 public:
  HubClient(std::string repo, const HubSettings& settings);

  /// The head of the main branch, for the price of one request.
  std::string main_commit(bool retry);
  /// Nothing if the commit has no such file.
  std::optional<RemoteFile> describe(const std::string& commit, const std::string& file);
  /// Completes `blob`, and checks its size and hash.
  void download(const RemoteFile& file, PartialBlob& blob);

 private:
  std::string url_of(const std::string& revision, const std::string& file) const;
  HttpResponse head(const std::string& url, std::string_view wanted, int attempts);
  void download_rest(const RemoteFile& file, PartialBlob& blob);
  void check_status(const HttpResponse& response) const;
  void wait_to_retry(int failures, const NetworkError& error) const;

  std::string repo_;
  HubSettings settings_;
  HttpClient http_;
};

}  // namespace lockstep::weights
