#pragma once

#include <optional>
#include <string>

#include "base/json/json.h"
#include "base/os/python_process.h"
#include "base/os/socket.h"

namespace lockstep::server {

/// A run of lockstep/_transfer/receiver.py, which is one member of a trainer's process group.
/// In a process of its own it can use torch itself, and a collective that is stuck can be killed.
/// Its calls throw CommError.
class Receiver {
 public:
  /// It may write the values that it receives to the file `memory`.
  explicit Receiver(const Fd& memory);

  const Fd& socket() const { return socket_; }
  void ask(const Json& command, const net::Limit& limit);
  /// Reads what has come, without waiting, and throws if the receiver has failed.
  bool has_replied();

 private:
  Fd socket_;
  std::optional<PythonProcess> process_;
  std::string reply_;
  bool owes_reply_ = false;
};

}  // namespace lockstep::server
