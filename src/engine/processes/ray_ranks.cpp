#include "engine/processes/ray_ranks.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/socket.h>

#include "base/env.h"
#include "base/error.h"
#include "base/os/log.h"
#include "fields/json_value.h"

namespace lockstep::engine {
namespace {

constexpr std::chrono::seconds kPatienceWithRay{1};
constexpr std::chrono::seconds kTimeToFreePlaces{15};
constexpr const char* kLauncherGone = "the connection with Ray has ended";

std::string to_hexadecimal(std::string_view bytes) {
  return fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(bytes)), ""));
}

}  // namespace

RayRanks::RayRanks(const EngineOptions& options) {
  if (options.ray_socket) {
    socket_.reset(::fcntl(*options.ray_socket, F_DUPFD_CLOEXEC, 0));
  } else {
    start_launcher();
  }
  if (!socket_ || ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK) != 0)
    fail_errno<EngineError>("cannot connect to Ray");
  send(Json::Object{{"replicas", options.data_parallel_size},
                    {"stages", options.pipeline_parallel_size},
                    {"stage_size", options.tensor_parallel_size},
                    {"platform", options.platform},
                    {"threads", fields::json_value(options.threads)},
                    {"timeout", options.timeout}});
  std::optional<Json> reply;
  while ((reply = receive()) && reply->find("notice") != nullptr)
    log::info("{}", reply->at("notice").as_string());
  if (!reply) throw EngineError(kLauncherGone);
  if (const Json* cause = reply->find("refusal")) throw InvalidArgument(cause->as_string());
  if (const Json* cause = reply->find("failure")) throw EngineError(cause->as_string());
  places_ = reply->at("places");
}

RayRanks::~RayRanks() {
  stop_watching_.set();
  if (watcher_.joinable()) watcher_.join();
  // Closing is not enough while a forked child holds the socket too.
  ::shutdown(socket_.get(), SHUT_WR);
  const net::Limit limit{.deadline = Deadline::after(kTimeToFreePlaces)};
  while (receive(limit)) {
  }
}

void RayRanks::start_launcher() {
  if (!PythonProcess::is_possible()) {
    fail<InvalidArgument>(
        "Ray needs the Python package's command: run `pip install '.[ray]'` in Lockstep's source, "
        "and then `python -m lockstep`");
  }
  int ends[2] = {-1, -1};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return;
  socket_.reset(ends[0]);
  const Fd theirs(ends[1]);
  // Our standard output carries results.
  launcher_.emplace(std::vector<std::string>{"lockstep._ray.launcher"},
                    PythonProcess::Streams{.input = theirs.get(), .output = STDERR_FILENO});
}

std::string RayRanks::host() const {
  return env("LOCKSTEP_HOST_IP").value_or(places_.as_array().at(0).at("address").as_string());
}

EngineOptions RayRanks::options_of(int rank, EngineOptions options) const {
  const Json& place = places_.as_array().at(rank);
  if (!place["device"].is_null()) options.first_device = static_cast<int>(place["device"].as_int());
  if (!place["threads"].is_null()) options.threads = static_cast<int>(place["threads"].as_int());
  return options;
}

void RayRanks::start(const std::vector<std::string>& assignments,
                     WorkerProcess::DeathCallback on_death) {
  Json::Array texts;
  for (const std::string& assignment : assignments) texts.emplace_back(to_hexadecimal(assignment));
  send(Json::Object{{"assignments", std::move(texts)}});
  watcher_ = std::jthread([this, callback = std::move(on_death)] { watch(callback); });
}

void RayRanks::watch(const WorkerProcess::DeathCallback& on_death) {
  const std::optional<Json> message = receive({.cancel = &stop_watching_});
  const Json cause = message ? (*message)["failure"] : Json(kLauncherGone);
  end_.set_value(cause.is_null() ? std::nullopt : std::optional(cause.as_string()));
  if (!cause.is_null()) on_death(cause.as_string());
}

std::string RayRanks::explain(const std::string& cause, const comm::World& world) const {
  if (death_.wait_for(kPatienceWithRay) == std::future_status::ready) {
    const std::optional<std::string>& death = death_.get();
    if (death) return *death == cause ? cause : fmt::format("{}; {}", cause, *death);
  }
  // Ray takes many seconds to give up on a node.
  for (int rank = 1; rank < world.size(); ++rank) {
    if (cause.find(world.describe(rank)) == std::string::npos) continue;
    return fmt::format("{}; rank {} was placed on {}", cause, rank,
                       places_.as_array().at(rank).at("node").as_string());
  }
  return cause;
}

void RayRanks::send(const Json& message) const {
  const std::string line = message.dump() + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    net::wait_for(socket_, POLLOUT, {});
    const size_t sent = net::send_some(socket_, rest);
    if (sent == 0) return;  // The launcher has gone, and may have left a message that says why.
    rest.remove_prefix(sent);
  }
}

std::optional<Json> RayRanks::receive(const net::Limit& limit) {
  try {
    while (received_.find('\n') == std::string::npos) {
      if (!net::wait_for(socket_, POLLIN, limit)) return std::nullopt;
      if (net::receive_some(socket_, received_).closed) return std::nullopt;
    }
    const size_t end = received_.find('\n');
    Json message = Json::parse(std::string_view(received_).substr(0, end));
    received_.erase(0, end + 1);
    return message;
  } catch (const Error&) {
    return std::nullopt;  // The wait was cancelled.
  }
}

}  // namespace lockstep::engine
