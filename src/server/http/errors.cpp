#include "server/http/errors.h"

#include "base/json/json.h"

namespace lockstep::server {
namespace {

// Clients try a 5xx again, so it is kept for what trying again may mend.
Status status_of(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const HttpError*>(&error)) return refusal->status();
  if (dynamic_cast<const NotServing*>(&error) != nullptr) return Status::kConflict;
  const bool is_bad_input = dynamic_cast<const InvalidArgument*>(&error) != nullptr ||
                            dynamic_cast<const ModelError*>(&error) != nullptr;
  return is_bad_input ? Status::kBadRequest : Status::kInternalError;
}

const char* type_of(Status status) {
  switch (status) {
    case Status::kUnauthorized: return "authentication_error";
    case Status::kForbidden: return "permission_error";
    case Status::kNotFound: return "not_found_error";
    case Status::kConflict: return "conflict_error";
    case Status::kTooManyRequests: return "rate_limit_error";
    case Status::kInternalError:
    case Status::kUnavailable: return "server_error";
    default: return "invalid_request_error";
  }
}

Reply reply_for(Status status, const char* message) {
  const Json::Object error{{"message", message},
                           {"type", type_of(status)},
                           {"param", nullptr},
                           {"code", static_cast<int>(status)}};
  const Json body = Json::Object{{"error", error}, {"success", false}, {"message", message}};
  Reply reply{status, body.dump()};
  if (status == Status::kUnauthorized) reply.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == Status::kTooManyRequests || status == Status::kUnavailable) {
    reply.headers.emplace_back("Retry-After", "1");
  }
  return reply;
}

}  // namespace

Reply error_reply(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    return reply_for(status_of(cause), cause.what());
  }
}

}  // namespace lockstep::server
