#include "server/http/listener.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <sys/resource.h>

#include <algorithm>

#include "base/os/log.h"
#include "base/os/socket.h"

namespace lockstep::server {
namespace {

using Descriptor =
    boost::asio::posix::basic_stream_descriptor<boost::asio::io_context::executor_type>;

// A request may be on its way. It should get an answer, and not lose its connection.
constexpr std::chrono::milliseconds kGrace{250};

// The engine needs descriptors too, for checkpoints and for the groups that it makes on waking.
size_t allow_many_connections() {
  constexpr rlim_t kMostFiles = 1 << 16;
  constexpr rlim_t kForTheEngine = 512;
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  const rlimit raised{std::max(files.rlim_cur, std::min(files.rlim_max, kMostFiles)),
                      files.rlim_max};
  if (::setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
  const rlim_t usable = std::min(files.rlim_cur, kMostFiles);
  return usable - std::min(kForTheEngine, usable / 2);
}

Clock::time_point idle_since(const std::shared_ptr<Connection>& connection) {
  return connection->idle_since().value_or(Clock::time_point::max());
}

bool has_idled(const std::shared_ptr<Connection>& connection) {
  return idle_since(connection) < Clock::now() - kGrace;
}

}  // namespace

/// Only waits. Accepting is left to net::accept_from(), whose sockets are closed on exec.
struct Listener::Watch {
  ~Watch() { descriptor.release(); }

  Descriptor descriptor;
};

Listener::Listener(EventLoop& loop, Fd socket, ConnectionOptions options)
    : loop_(loop),
      options_(std::move(options)),
      socket_(std::move(socket)),
      watch_(new Watch{Descriptor(loop.context().get_executor(), socket_.get())}),
      max_connections_(allow_many_connections()) {}

Listener::~Listener() = default;

void Listener::tick() {
  for (const auto& connection : connections_) {
    connection->check_deadlines();
    if (!socket_ && has_idled(connection)) connection->close();
  }
  std::erase_if(connections_, std::mem_fn(&Connection::is_closed));
  if (socket_ && !is_waiting_) wait_for_clients();
}

void Listener::drain() {
  accept_waiting();
  watch_.reset();
  socket_.reset();
  for (const auto& connection : connections_) connection->stop_keeping_alive();
}

void Listener::close_all() {
  for (const auto& connection : std::exchange(connections_, {})) connection->close();
}

void Listener::wait_for_clients() {
  is_waiting_ = true;
  watch_->descriptor.async_wait(Descriptor::wait_read, [this](boost::system::error_code error) {
    is_waiting_ = false;
    if (!error && socket_ && accept_waiting()) wait_for_clients();
  });
}

bool Listener::accept_waiting() try {
  while (connections_.size() < max_connections_ || make_room()) {
    Fd client = net::accept_from(socket_);
    if (!client) return true;
    connections_.push_back(Connection::start(loop_, std::move(client), options_));
  }
  return false;
} catch (const CommError& error) {
  log::warning("{}", error.what());
  return false;
}

// Silent and stalled clients must not be able to keep others out.
bool Listener::make_room() {
  const auto& oldest = *std::ranges::min_element(connections_, {}, idle_since);
  if (has_idled(oldest)) {
    oldest->close();
  } else if (const auto stalled = std::ranges::find_if(connections_, &Connection::is_stalled);
             stalled != connections_.end()) {
    (*stalled)->close();
  }
  return std::erase_if(connections_, std::mem_fn(&Connection::is_closed)) > 0;
}

}  // namespace lockstep::server
