#include "server/server.h"

#include <malloc.h>

#include "base/error.h"
#include "base/os/log.h"
#include "base/os/socket.h"
#include "server/http/listener.h"
#include "server/routes/routes.h"

namespace lockstep::server {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kTick{100};
// The last steps of a drain: for the engine to end the requests that were aborted, for clients to
// take their replies, and for the ranks to exit. After a failure only the last two are left.
constexpr Seconds kToAbort{3};
constexpr Seconds kToReply{1};
constexpr Seconds kToExit{2};

void validate_options(const ServerOptions& options) {
  const auto require = [](bool holds, const char* flag, const char* rule) {
    if (!holds) fail<InvalidArgument>("{} must be {}", flag, rule);
  };
  validate(options.access);
  require(options.port >= 0 && options.port <= UINT16_MAX, "--port", "from 0 to 65535");
  require(options.limits.max_body_bytes > 0, "--max-body-bytes", "above 0");
  require(options.limits.client_memory_bytes >= 1 << 20, "--client-memory-bytes",
          "1048576 or more");
  require(options.limits.max_queued_requests > 0, "--max-queued-requests", "above 0");
  require(options.client_timeout > 0, "--client-timeout", "above 0");
  require(options.trainer_timeout > 0, "--trainer-timeout", "above 0");
  require(options.drain_timeout >= 0, "--drain-timeout", "0 or more");
}

/// Gives the memory of a burst of requests back, for the trainer that shares the host.
class HeapTrimmer {
 public:
  // Left to itself, glibc raises both with each large block, until a thread's arena keeps 64 MiB.
  HeapTrimmer() {
    ::mallopt(M_MMAP_THRESHOLD, 1 << 20);
    ::mallopt(M_TRIM_THRESHOLD, 1 << 18);
  }

  void tick(bool is_idle) {
    if (!is_idle) due_ = Deadline::after(std::chrono::seconds(1));
    if (!due_.passed()) return;
    ::malloc_trim(0);
    due_ = Deadline::never();
  }

 private:
  Deadline due_ = Deadline::never();
};

/// The parts of a running server, and its way from serving through draining to its end.
class Server {
 public:
  Server(Engine& engine, Port port, const ServerOptions& options, const Supervisor& supervisor)
      : supervisor_(supervisor),
        budget_(options.limits.client_memory_bytes,
                [this](Task task) { loop_.post(std::move(task)); }),
        services_{engine, options, loop_, budget_},
        listener_(loop_, std::move(port.socket),
                  {budget_, Seconds(options.client_timeout),
                   std::bind_front(&RouteTable::dispatch, &routes_), std::move(port.tls)}) {
    add_generation_routes(routes_, services_, queue_);
    add_info_routes(routes_, services_);
    add_discovery_routes(routes_, services_);
    add_sglang_info_routes(routes_, services_);
    add_control_routes(routes_, services_, queue_);
    add_broadcast_routes(routes_, services_);
  }

  /// The engine's callbacks post to the loop, so it has to end first.
  ~Server() { services_.engine.shutdown(); }

  void run() try {
    loop_.run(kTick, [&] {
      notice_failure();
      if (!drain_deadline_ && supervisor_.should_drain()) begin_drain(stopping());
      return tick();
    });
    if (failure_) std::rethrow_exception(failure_);
  } catch (const std::exception&) {
    // An upload's thread waits for the loop, which therefore must not end first.
    if (!drain_deadline_) listener_.drain();
    listener_.close_all();
    services_.broadcasts.stop();
    loop_.run(kTick, [this] { return !services_.is_idle(); });
    throw;
  }

 private:
  static std::exception_ptr stopping() {
    log::info("draining: new requests are refused, and those under way may finish");
    return std::make_exception_ptr(HttpError(Status::kUnavailable, "the server is shutting down"));
  }

  void notice_failure() {
    if (failure_) return;
    try {
      services_.engine.check_health();
    } catch (const EngineError& error) {
      failure_ = std::current_exception();
      begin_drain(failure_);
      close_deadline_ = Deadline::after(kToReply);
      supervisor_.fail_after((kToReply + kToExit).count(), error.what());
    }
  }

  void begin_drain(const std::exception_ptr& refusal) {
    routes_.refuse_all(refusal);
    if (drain_deadline_) return;
    listener_.drain();
    services_.broadcasts.stop();
    drain_deadline_ = Deadline::after(Seconds(services_.options.drain_timeout));
  }

  /// Returns false once it has drained.
  bool tick() {
    listener_.tick();
    queue_.tick();
    budget_.tick();
    end_forsaken_update();
    tend_broadcasts();
    const bool is_idle = queue_.is_empty() && services_.is_idle();
    heap_.tick(is_idle);
    if (!drain_deadline_) return true;
    end_lingering_requests();
    return !is_idle || listener_.has_connections();
  }

  void end_forsaken_update() {
    WeightUploads& uploads = services_.uploads;
    if (!services_.control.is_idle() || !uploads.is_open()) return;
    if (!drain_deadline_ && !uploads.has_expired()) return;
    const char* cause = drain_deadline_ ? "the server is shutting down"
                                        : "its next part did not come in time (--client-timeout)";
    services_.turns.parts().run([&uploads, cause] { uploads.displace(cause); },
                                [](const auto& /*none*/) {});
  }

  void tend_broadcasts() {
    WeightBroadcasts& broadcasts = services_.broadcasts;
    if (!services_.control.is_idle() || services_.uploads.is_open()) return;
    if (!broadcasts.needs_tending(/*is_awaited=*/services_.turns.waiting() > 0)) return;
    services_.turns.parts().run([&broadcasts] { broadcasts.tend(); }, [](const auto& /*none*/) {});
  }

  // Requests that were kept through a pause or a sleep would never finish.
  void end_lingering_requests() {
    const Engine& engine = services_.engine;
    if (engine.is_paused() || engine.is_sleeping() || drain_deadline_->passed()) {
      queue_.abort(std::nullopt);
      if (!abort_deadline_) abort_deadline_ = Deadline::after(kToAbort);
    }
    if (!close_deadline_ && abort_deadline_ && abort_deadline_->passed()) {
      queue_.fail_all(std::make_exception_ptr(HttpError(
          Status::kUnavailable,
          "the server is shutting down, and the engine has not ended this request in time")));
      close_deadline_ = Deadline::after(kToReply);
    }
    if (close_deadline_ && close_deadline_->passed()) listener_.close_all();
  }

  const Supervisor& supervisor_;
  MemoryBudget budget_;  // It outlives the loop, whose last tasks may hold memory.
  EventLoop loop_;
  Services services_;
  RouteTable routes_{services_};
  GenerationQueue queue_{services_};
  Listener listener_;
  std::exception_ptr failure_;
  std::optional<Deadline> drain_deadline_;
  std::optional<Deadline> abort_deadline_;
  std::optional<Deadline> close_deadline_;
  HeapTrimmer heap_;
};

}  // namespace

double ServerOptions::longest_drain() const {
  return drain_timeout + (kToAbort + kToReply + kToExit).count();
}

Port listen(const ServerOptions& options) {
  validate_options(options);
  Port port{.tls = make_tls_context(options.tls)};
  try {
    port.socket = net::listen_tcp({options.host, options.port});
  } catch (const CommError& error) {
    throw InvalidArgument(error.what());
  }
  if (is_loopback(net::local_address(port.socket).host) || !options.access.api_key.empty())
    return port;
  if (options.access.enable_control) {
    fail<InvalidArgument>(
        "--enable-control on {} needs --api-key, or anyone who reaches it could change the model",
        options.host);
  }
  if (options.tls.cert_reqs != TlsOptions::kRequiredCertificate)
    log::warning("there is no --api-key, so anyone who reaches {} can use the model", options.host);
  return port;
}

void serve(Engine& engine, Port port, const ServerOptions& options, const Supervisor& supervisor) {
  const std::string address = net::to_string(net::local_address(port.socket));
  const char* scheme = port.tls ? "https" : "http";
  Server server(engine, std::move(port), options, supervisor);
  log::info("listening on {}://{}", scheme, address);
  server.run();
}

}  // namespace lockstep::server
