#include "weights/hub_client.h"

#include <charconv>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"

namespace lockstep::weights {
namespace {

constexpr int kAttempts = 4;
constexpr long kNotFound = 404;
constexpr int64_t kLargeFileBytes = 10'000'000;  // Smaller ones arrive too soon to mention.

// The hub's own name for the header comes first: the plain one may describe a redirect.
std::string linked_header(const HttpResponse& response, const char* linked, const char* plain) {
  return response.header(linked).value_or(response.header(plain).value_or(""));
}

std::string etag_of(const HttpResponse& response) {
  std::string etag = linked_header(response, "x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

int64_t size_of_file(const HttpResponse& response) {
  const std::string text = linked_header(response, "x-linked-size", "content-length");
  int64_t size = -1;
  std::from_chars(text.data(), text.data() + text.size(), size);
  return size;
}

}  // namespace

HubClient::HubClient(std::string repo, const HubSettings& settings)
    : repo_(std::move(repo)), settings_(settings), http_(settings.endpoint, settings.token) {}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, revision,
                     escape_url_path(file));
}

void HubClient::check_status(const HttpResponse& response) const {
  const long status = response.status;
  if (status < 400) return;
  const std::string message = response.header("x-error-message").value_or("");
  const std::string answer =
      fmt::format("HTTP {}{}{}", status, message.empty() ? "" : ": ", message);
  if (status >= 500 || status == 408 || status == 429) {
    fail<NetworkError>("{}: {}", settings_.endpoint, answer);
  }
  const char* mend = settings_.token.empty() ? "set HF_TOKEN" : "check that your token has access";
  fail<ModelError>(
      "{} is neither a folder nor a model that {} serves ({}); if it is private or gated, {}",
      repo_, settings_.endpoint, answer, mend);
}

void HubClient::wait_to_retry(int failures, const NetworkError& error) const {
  log::warning("{}; trying again", error.what());
  std::this_thread::sleep_for(settings_.first_retry_delay * (1 << (failures - 1)));
}

HttpResponse HubClient::head(const std::string& url, std::string_view wanted, int attempts) {
  for (int attempt = 1;; ++attempt) {
    try {
      HttpResponse response = http_.head(url, wanted, settings_.lookup_timeout_seconds);
      if (response.status != kNotFound) check_status(response);
      return response;
    } catch (const NetworkError& error) {
      if (attempt == attempts) throw;
      wait_to_retry(attempt, error);
    }
  }
}

std::string HubClient::main_commit(bool retry) {
  const HttpResponse response =
      head(url_of("main", "config.json"), "x-repo-commit", retry ? kAttempts : 1);
  if (response.header("x-error-code") == "EntryNotFound") {
    fail<ModelError>("{} has no config.json on the hub", repo_);
  }
  check_status(response);
  std::string commit = response.header("x-repo-commit").value_or("");
  if (!is_plain_name(commit)) {
    fail<ModelError>("{} names no commit for {}; is it a model hub?", settings_.endpoint, repo_);
  }
  return commit;
}

std::optional<RemoteFile> HubClient::describe(const std::string& commit, const std::string& file) {
  const std::string url = url_of(commit, file);
  const HttpResponse response = head(url, "x-linked-size", kAttempts);
  if (response.status == kNotFound) return std::nullopt;
  RemoteFile remote{file, url, etag_of(response), size_of_file(response)};
  if (!is_plain_name(remote.etag) || remote.size < 0) {
    fail<ModelError>("{} gives no usable ETag and size for {}", settings_.endpoint, file);
  }
  return remote;
}

void HubClient::download_rest(const RemoteFile& file, PartialBlob& blob) {
  ProgressBar bar(settings_.progress_bars);
  double received = 0;
  const auto sink = [&](int64_t offset, std::string_view bytes) {
    if (offset == 0) blob.clear();  // The server may have ignored our range.
    if (offset + std::ssize(bytes) > file.size) {
      fail<NetworkError>("{}: {} is longer than was announced", settings_.endpoint, file.name);
    }
    blob.append(bytes);
    received += static_cast<double>(bytes.size());
    if (bar.due()) {
      const std::string rate = format_bytes(received / bar.elapsed_seconds());
      bar.draw(static_cast<double>(blob.size()) / static_cast<double>(file.size),
               fmt::format("{}/s, {}", rate, file.name));
    }
  };
  check_status(http_.get(file.url, blob.size(), sink, settings_.download_timeout_seconds));
  if (blob.size() < file.size) {
    fail<NetworkError>("{}: {} ended after {} of {} bytes", settings_.endpoint, file.name,
                       blob.size(), file.size);
  }
}

void HubClient::download(const RemoteFile& file, PartialBlob& blob) {
  if (file.size >= kLargeFileBytes) {
    log::info("fetching {} of {} ({})", file.name, repo_,
              format_bytes(static_cast<double>(file.size)));
  }
  // Only tries that get no further than before count, so a long download outlasts a bad link.
  int64_t furthest = blob.size();
  for (int failures = 0;;) {
    try {
      if (blob.size() < file.size) download_rest(file, blob);
      if (blob.size() == file.size && blob.matches(file.etag)) return;
      blob.clear();
      fail<NetworkError>("{}: {} does not match its hash", settings_.endpoint, file.name);
    } catch (const NetworkError& error) {
      failures = blob.size() > furthest ? 1 : failures + 1;
      furthest = std::max(furthest, blob.size());
      if (failures == kAttempts) throw;
      wait_to_retry(failures, error);
    }
  }
}

}  // namespace lockstep::weights
