#include "server/routes/route_table.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/os/log.h"
#include "server/http/errors.h"
#include "server/http/target.h"

namespace lockstep::server {
namespace {

void reply_to_errors(Exchange& exchange, const Task& handle) {
  try {
    handle();
  } catch (const std::exception&) {
    exchange.reply(error_reply(std::current_exception()));
  }
}

Reply method_not_allowed(const std::string& allowed) {
  Reply reply = error_reply(std::make_exception_ptr(
      HttpError(Status::kMethodNotAllowed, "this route takes {}", allowed)));
  reply.headers.emplace_back("Allow", allowed);
  return reply;
}

}  // namespace

void RouteTable::add(const std::string& method, const std::string& path, Access access,
                     Handler handler) {
  routes_[path][method] = {access, std::move(handler)};
}

void RouteTable::add_status(const std::string& path, const std::function<Json()>& describe) {
  add("GET", path, Access::kClient,
      [describe](const ExchangePtr& exchange) { exchange->reply({.body = describe().dump()}); });
}

void RouteTable::add_post(const std::string& path, Access access, const BodyHandler& handler) {
  add("POST", path, access, with_body(handler));
}

void RouteTable::add_json(const std::string& method, const std::string& path, Access access,
                          Executor& executor, const JsonHandler& handler) {
  const auto on_body = [&executor, handler](const ExchangePtr& exchange, const BodyPtr& body) {
    reply_from(executor, exchange, [exchange, handler, body] {
      const Json arguments = parse_arguments(exchange->head().target, body->text);
      Fields fields(arguments);
      return handler(fields, *exchange).dump();
    });
  };
  add(method, path, access, with_body(on_body));
}

RouteTable::Handler RouteTable::with_body(const BodyHandler& handler) const {
  return [handler, limit = services_.options.limits.max_body_bytes](const ExchangePtr& exchange) {
    read_body(exchange, limit, [handler, exchange](const BodyPtr& body, const auto& error) {
      if (error) return exchange->reply(error_reply(error));
      reply_to_errors(*exchange, [&] { handler(exchange, body); });
    });
  };
}

Json RouteTable::describe_paths() const {
  Json::Object paths;
  for (const auto& [path, methods] : routes_) {
    Json::Object operations;
    for (const auto& [method, route] : methods)
      operations.emplace_back(lower_case(method), Json::Object{});
    paths.emplace_back(path, std::move(operations));
  }
  return paths;
}

void RouteTable::dispatch(const ExchangePtr& exchange, const std::exception_ptr& error) {
  const std::string_view path = path_of(exchange->head().target);
  const auto found = std::ranges::find_if(routes_, [path](const auto& route) {
    return route.first.ends_with('/') ? path.starts_with(route.first) : path == route.first;
  });
  const bool is_known = found != routes_.end();
  // An unknown path is a client's text, and would be a new label of a metric.
  exchange->on_end([this, &ended = *exchange, label = is_known ? found->first : "unknown"] {
    record(ended, label);
  });
  if (error) return exchange->reply(error_reply(error));
  reply_to_errors(*exchange, [&] { route(exchange, is_known ? &found->second : nullptr); });
}

void RouteTable::route(const ExchangePtr& exchange, const Methods* methods) const {
  const RequestHead& head = exchange->head();
  const std::string method = head.method == "HEAD" ? "GET" : head.method;
  const bool exists = methods != nullptr && methods->contains(method);
  const Access access = exists ? methods->at(method).access : Access::kClient;
  check_access(head, exchange->peer(), access, services_.options.access);
  if (access == Access::kControl) exchange->mark_as_control();
  if (methods == nullptr) throw HttpError(Status::kNotFound, "there is no such route");
  if (refusal_) std::rethrow_exception(refusal_);
  if (exists) return methods->at(method).handler(exchange);
  std::string allowed;
  for (const auto& [name, unused] : *methods) allowed += (allowed.empty() ? "" : ", ") + name;
  exchange->reply(method_not_allowed(allowed));
}

void RouteTable::record(const Exchange& exchange, const std::string& path) {
  const auto status = static_cast<int>(exchange.outcome());
  ++services_.metrics.requests[{path, status}];
  if (!services_.options.logs_requests) return;
  const std::string& method = exchange.head().method;
  log::info("{} {:.8} {} {} {:.3f} s{}", exchange.peer(), method.empty() ? "-" : method, path,
            status, exchange.seconds(), exchange.log_note);
}

void reply_from(Executor& executor, const ExchangePtr& exchange,
                std::function<std::string()> work) {
  const auto body = std::make_shared<std::string>();
  const auto print = [body, make = std::move(work)] { *body = make(); };
  run_within_budget(executor, exchange, print, [body, exchange](const std::exception_ptr& error) {
    exchange->reply(error ? error_reply(error) : Reply{.body = std::move(*body)});
  });
}

}  // namespace lockstep::server
