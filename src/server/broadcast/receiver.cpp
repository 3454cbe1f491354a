#include "server/broadcast/receiver.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "base/error.h"

namespace lockstep::server {

Receiver::Receiver(const Fd& memory) {
  if (!PythonProcess::is_possible()) {
    fail<CommError>(
        "a broadcast needs torch, and so the Python package's command: start the server with "
        "`python -m lockstep serve`");
  }
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    fail_errno<CommError>("cannot start a receiver");
  socket_.reset(ends[0]);
  const Fd theirs(ends[1]);
  ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  process_.emplace(std::vector<std::string>{"lockstep._transfer.receiver"},
                   PythonProcess::Streams{.input = theirs.get(), .output = STDERR_FILENO});
  net::send_some(socket_, "m", memory.get());
}

void Receiver::ask(const Json& command, const net::Limit& limit) {
  const std::string line = command.dump() + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    has_replied();
    if (!net::wait_for(socket_, POLLOUT, limit)) fail<CommError>("a receiver is stuck");
    rest.remove_prefix(net::send_some(socket_, rest));
  }
  owes_reply_ = true;
}

bool Receiver::has_replied() {
  const bool has_ended = net::receive_some(socket_, reply_).closed;
  if (reply_.starts_with('\n')) {
    reply_.erase(0, 1);
    owes_reply_ = false;
  }
  if (const size_t end = reply_.find('\n'); end != std::string::npos)
    fail<CommError>("torch.distributed failed in the server: {}", reply_.substr(0, end));
  if (has_ended) fail<CommError>("a receiver died; the server's log may say why");
  return !owes_reply_;
}

}  // namespace lockstep::server
