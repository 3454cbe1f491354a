#pragma once

#include <fmt/core.h>

#include <string>

#include "lockstep/error.h"

namespace lockstep::protocol {

enum class Status : int {
  kOk = 200,
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kMethodNotAllowed = 405,
  kRequestTimeout = 408,
  kConflict = 409,
  kGone = 410,
  kContentTooLarge = 413,
  kTooManyRequests = 429,
  kHeadTooLarge = 431,
  kClientLeft = 499,  ///< nginx's number. It is only ever logged.
  kInternalError = 500,
  kUnavailable = 503,
};

/// A refusal with a status of its own. InvalidArgument and its kin get theirs from their type.
class HttpError : public Error {
 public:
  template <typename... Args>
  HttpError(Status status, fmt::format_string<Args...> format, Args&&... args)
      : Error(fmt::format(format, std::forward<Args>(args)...)), status_(status) {}

  Status status() const { return status_; }

 private:
  Status status_;
};

}  // namespace lockstep::protocol
