#pragma once

#include <exception>
#include <functional>
#include <map>
#include <string>

#include "protocol/requests/fields.h"
#include "server/http/request_body.h"
#include "server/state/services.h"

namespace lockstep::server {

using protocol::Fields;

/// Finds a request's route, checks its access, turns what it throws into a reply, and logs it.
class RouteTable {
 public:
  using Handler = std::function<void(const ExchangePtr&)>;
  using BodyHandler = std::function<void(const ExchangePtr&, const BodyPtr&)>;
  /// It must call refuse_others() before it acts.
  using JsonHandler = std::function<Json(Fields&, const Exchange&)>;

  explicit RouteTable(Services& services) : services_(services) {}

  /// The handler runs on the loop, and reads the body itself. A path that ends in a slash stands
  /// for all paths below it.
  void add(const std::string& method, const std::string& path, Access access, Handler handler);
  /// A GET that is answered at once, on the loop.
  void add_status(const std::string& path, const std::function<Json()>& describe);
  /// A POST whose handler runs on the loop once the body has come.
  void add_post(const std::string& path, Access access, const BodyHandler& handler);
  /// A route from JSON to JSON that runs off the loop.
  void add_json(const std::string& method, const std::string& path, Access access,
                Executor& executor, const JsonHandler& handler);

  /// OpenAPI's `paths`, without schemas.
  Json describe_paths() const;

  void dispatch(const ExchangePtr& exchange, const std::exception_ptr& error);
  /// From now on every request gets this error.
  void refuse_all(std::exception_ptr cause) { refusal_ = std::move(cause); }

 private:
  struct Route {
    Access access;
    Handler handler;
  };
  using Methods = std::map<std::string, Route>;

  Handler with_body(const BodyHandler& handler) const;
  void route(const ExchangePtr& exchange, const Methods* methods) const;
  void record(const Exchange& exchange, const std::string& path);

  Services& services_;
  std::map<std::string, Methods, std::less<>> routes_;
  std::exception_ptr refusal_;
};

/// Runs `work` within the budget, unless the client leaves first, and replies with its result or
/// error.
void reply_from(Executor& executor, const ExchangePtr& exchange, std::function<std::string()> work);

}  // namespace lockstep::server
