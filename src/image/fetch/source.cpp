#include "image/fetch/source.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <climits>

#include "base/ascii.h"
#include "base/env.h"
#include "base/error.h"
#include "base/json/json.h"
#include "base/os/fd.h"
#include "base/os/io.h"
#include "image/codecs/decode.h"
#include "image/fetch/base64.h"
#include "weights/hub/http.h"

namespace lockstep::image {
namespace {

constexpr const char* kTimeoutVariable = "LOCKSTEP_IMAGE_FETCH_TIMEOUT";
constexpr int kDefaultTimeoutSeconds = 30;

// Schemes and media types are not case-sensitive.
bool starts_with_word(std::string_view text, std::string_view word) {
  return lower_case(text.substr(0, word.size())) == word;
}

void check_file_size(int64_t bytes) {
  if (bytes <= kMaxFileBytes) return;
  fail("it is larger than the limit of {} MiB", kMaxFileBytes >> 20);
}

std::string read_image_file(const std::string& path, const Access& access) {
  if (path.find('\0') != std::string::npos) fail("its path holds a NUL");
  access.check_path(path);
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail_errno("cannot open {}", path);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path);
  check_file_size(status.st_size);
  std::string bytes(status.st_size, '\0');
  bytes.resize(read_at(file.get(), 0, std::as_writable_bytes(std::span(bytes)), path));
  return bytes;
}

std::string read_file_url(std::string_view url, const Access& access) {
  url.remove_prefix(std::string_view("file://").size());
  if (starts_with_word(url, "localhost/")) url.remove_prefix(url.find('/'));
  return read_image_file(weights::unescape_url(url), access);
}

int timeout_seconds() {
  const std::string text = env(kTimeoutVariable).value_or(std::to_string(kDefaultTimeoutSeconds));
  int seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || seconds < 1) {
    fail("{} must be a whole number of seconds above 0, not {}", kTimeoutVariable, text);
  }
  return seconds;
}

std::string download(const std::string& url, const Access& access) {
  const int seconds = timeout_seconds();
  const Deadline deadline = Deadline::after(std::chrono::seconds(seconds));
  std::string bytes;
  const auto append = [&](int64_t /*offset*/, std::string_view piece) {
    check_file_size(std::ssize(bytes) + std::ssize(piece));
    bytes += piece;
  };
  try {
    weights::HttpClient client(url, /*token=*/"", deadline);
    client.set_gate(std::bind_front(&Access::check_connection, &access));
    // A second more for silence, so that the deadline is what ends every slow download.
    const long status = client.get(url, 0, append, seconds + 1L).status;
    if (status / 100 != 2) fail("cannot fetch it: the server answers HTTP {}", status);
  } catch (const ModelError& error) {
    constexpr int kTimerSlackMs = 10;
    if (deadline.poll_timeout() > kTimerSlackMs) fail("cannot fetch it: {}", error.what());
    fail("cannot fetch it within {} s ({})", seconds, kTimeoutVariable);
  }
  return bytes;
}

std::string read_data_url(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos) fail("its data URL has no comma before the data");
  const std::string_view header = url.substr(0, comma);
  std::string data = weights::unescape_url(url.substr(comma + 1));
  if (!starts_with_word(header.substr(header.rfind(';') + 1), "base64")) return data;
  std::optional<std::string> bytes = decode_base64(data);
  if (!bytes) fail("its data URL holds characters that are not base64");
  return std::move(*bytes);
}

// A JPEG's base64 starts with a slash, and many a path is valid base64, so the content decides.
std::string read_path_or_base64(std::string_view text, const Access& access) {
  std::optional<std::string> bytes = decode_base64(text);
  const bool fits_a_path = text.size() < PATH_MAX;
  if (bytes && (has_image_signature(*bytes) || !fits_a_path)) return std::move(*bytes);
  if (!fits_a_path) fail("{} is neither a path, a URL nor base64", Json(text).excerpt());
  return read_image_file(std::string(text), access);
}

std::string read_base64(std::string_view text) {
  std::optional<std::string> bytes = decode_base64(text);
  if (bytes) return std::move(*bytes);
  fail("it must be a data URL or base64, since the server opens no file and fetches no URL");
}

}  // namespace

std::string load_reference(std::string_view reference, const Access& access) try {
  if (reference.empty()) fail("it is an empty string");
  check_file_size(std::ssize(reference) / 4 * 3);
  if (starts_with_word(reference, "data:")) return read_data_url(reference);
  if (access.is_inline_only()) return read_base64(reference);
  if (starts_with_word(reference, "http://") || starts_with_word(reference, "https://")) {
    return download(std::string(reference), access);
  }
  if (starts_with_word(reference, "file://")) return read_file_url(reference, access);
  return read_path_or_base64(reference, access);
} catch (const Error& error) {
  // Whatever went wrong, it is this request's alone.
  throw InvalidArgument(error.what());
}

Image load(Image image, const Access& access) {
  const auto* reference = std::get_if<ImageReference>(&image);
  if (reference == nullptr) return image;
  return EncodedImage{load_reference(reference->text, access)};
}

}  // namespace lockstep::image
