#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "server/broadcast/bucket.h"
#include "server/broadcast/receiver.h"

namespace lockstep::server {

/// The server's place in a trainer's process group.
struct GroupSpec {
  std::string name;
  net::Address master;  ///< Of the trainer's store.
  std::string backend;
  int world_size = 0;
  int first_rank = 0;
  int ranks = 0;  ///< How many the trainer has counted for this server.
  bool is_on_gpu = false;

  bool operator==(const GroupSpec&) const = default;
};

/// The receivers that stand for the server's ranks in that group. Its calls throw CommError if the
/// trainer or a receiver fails, and it can then only be destroyed.
class TrainerGroup {
 public:
  struct Patience {
    std::chrono::duration<double> to_listen;  ///< For the trainer to open its store.
    std::chrono::duration<double> to_send;
    const net::Event& cancel;
  };
  using Put = std::function<void(std::span<const NamedTensor>)>;

  /// `poll` is called until the trainer's store listens, and may throw.
  TrainerGroup(GroupSpec spec, const Patience& patience, const std::function<void()>& poll);

  const GroupSpec& spec() const { return spec_; }
  /// Calls `put` with a few tensors at a time, while the next ones arrive.
  void receive(const Bucket& bucket, const Put& put);
  /// Between buckets, whether check() has something to say. It does not wait.
  bool has_news() const;
  void check();
  /// Gives back the memory that the tensors passed through.
  void trim() const;

 private:
  struct Unmap {
    void operator()(std::byte* start) const;
  };

  void watch_trainer(const std::function<void()>& poll);
  std::vector<pollfd> sockets() const;
  void ask_all(const std::function<Json(int index)>& command);
  bool have_replied();
  void await_replies();

  const GroupSpec spec_;
  const Patience patience_;
  Fd memory_;
  std::unique_ptr<std::byte, Unmap> mapping_;
  Fd trainer_;  // A connection to its store that carries nothing, and closes when the trainer dies.
  std::deque<Receiver> receivers_;
};

}  // namespace lockstep::server
