#include "weights/hub/hub_client.h"

#include <charconv>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/json/json.h"
#include "base/os/log.h"
#include "base/os/progress.h"

namespace lockstep::weights {
namespace {

constexpr int kAttempts = 4;
constexpr long kNotFound = 404;
constexpr long kTooManyRequests = 429;
constexpr size_t kMaxListingBytes = 64 << 20;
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

// Its RateLimit header reads `"resolvers";r=0;t=55`, where t is the seconds until the next window.
std::chrono::seconds wait_asked_by(const HttpResponse& response) {
  const std::string limit = response.header("ratelimit").value_or("");
  int64_t seconds = 0;
  if (const size_t at = limit.rfind("t="); response.status == kTooManyRequests && at != limit.npos)
    std::from_chars(limit.data() + at + 2, limit.data() + limit.size(), seconds);
  return std::chrono::seconds(std::max(seconds, response.retry_after_seconds));
}

// A proxy or a server in trouble may answer 404 too, but without these.
bool says_entry_is_absent(const HttpResponse& response) {
  return response.header("x-error-code") == "EntryNotFound" && response.header("x-repo-commit");
}

}  // namespace

HubClient::HubClient(std::string repo, const HubSettings& settings)
    : repo_(std::move(repo)), settings_(settings), http_(settings.endpoint, settings.token) {}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  std::string one_part;  // As for refs/pr/1.
  for (const char c : revision) one_part += c == '/' ? "%2F" : std::string(1, c);
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, one_part,
                     escape_url_path(file));
}

void HubClient::check_status(const HttpResponse& response) {
  const long status = response.status;
  if (status < 400) return;
  const std::string message = response.header("x-error-message").value_or("");
  const std::string answer =
      fmt::format("HTTP {}{}{}", status, message.empty() ? "" : ": ", message);
  if (status >= 500 || status == 408 || status == kTooManyRequests) {
    asked_wait_ = wait_asked_by(response);
    fail<NetworkError>("{}: {}", settings_.endpoint, answer);
  }
  const char* mend = settings_.token.empty() ? "set HF_TOKEN" : "check that your token has access";
  fail<ModelError>(
      "{} is neither a folder nor a model that {} serves ({}); if it is private or gated, {}",
      repo_, settings_.endpoint, answer, mend);
}

void HubClient::wait_to_retry(int failures, const NetworkError& error) {
  const std::chrono::seconds asked = std::exchange(asked_wait_, std::chrono::seconds(0));
  if (asked > settings_.longest_wait)
    fail<NetworkError>("{}, and it asks to be left alone for {} s", error.what(), asked.count());
  log::warning("{}; trying again{}", error.what(),
               asked.count() > 0 ? fmt::format(" in {} s, as it asks", asked.count()) : "");
  std::this_thread::sleep_for(asked + settings_.first_retry_delay * (1 << (failures - 1)));
}

HttpResponse HubClient::with_retries(int attempts, const std::function<HttpResponse()>& request) {
  for (int attempt = 1;; ++attempt) {
    try {
      HttpResponse response = request();
      if (response.status != kNotFound) check_status(response);
      return response;
    } catch (const NetworkError& error) {
      if (attempt == attempts) throw;
      wait_to_retry(attempt, error);
    }
  }
}

std::string HubClient::find_commit(const std::string& revision, const std::string& file,
                                   bool retry) {
  const HttpResponse response = with_retries(retry ? kAttempts : 1, [&] {
    return http_.head(url_of(revision, file), "x-repo-commit", settings_.lookup_timeout_seconds);
  });
  const std::optional<std::string> error = response.header("x-error-code");
  if (error == "EntryNotFound") fail<ModelError>("{} has no {} on the hub", repo_, file);
  if (error == "RevisionNotFound") fail<ModelError>("{} has no revision {}", repo_, revision);
  check_status(response);
  std::string commit = response.header("x-repo-commit").value_or("");
  if (!is_plain_name(commit)) {
    fail<ModelError>("{} names no commit for {}; is it a model hub?", settings_.endpoint, repo_);
  }
  return commit;
}

// Some mirrors drop the headers of a 404, but pass the commit's list of files on.
bool HubClient::is_unlisted(const std::string& commit, const std::string& file) try {
  if (!listing_) {
    const std::string url = fmt::format("{}/api/models/{}/revision/{}?expand=siblings",
                                        settings_.endpoint, repo_, commit);
    std::string body;
    const auto sink = [&](int64_t /*offset*/, std::string_view bytes) {
      if (body.append(bytes).size() > kMaxListingBytes) fail<InvalidArgument>("it is too long");
    };
    http_.get(url, 0, sink, settings_.download_timeout_seconds);
    const Json model = Json::parse(body);
    std::set<std::string> files;
    for (const Json& entry : model.at("siblings").as_array())
      files.insert(entry.at("rfilename").as_string());
    listing_ = std::move(files);
  }
  return !listing_->contains(file);
} catch (const InvalidArgument& error) {
  log::debug("there is no list of the files of {}: {}", repo_, error.what());
  return false;
}

std::optional<RemoteFile> HubClient::describe(const std::string& commit, const std::string& file) {
  const std::string url = url_of(commit, file);
  const HttpResponse response = with_retries(kAttempts, [&] {
    HttpResponse answer = http_.head(url, "x-linked-size", settings_.lookup_timeout_seconds);
    if (answer.status == kNotFound && !says_entry_is_absent(answer) && !is_unlisted(commit, file)) {
      fail<NetworkError>("{}: HTTP 404 for {}, with no word that the model lacks it",
                         settings_.endpoint, file);
    }
    return answer;
  });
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
