#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/world/communicator.h"
#include "lockstep/comm/group.h"

namespace lockstep::comm {

/// A group's hold on a communicator, which it can give up and take again. As a Backend, it checks
/// its caller's arguments and passes the call on.
class Group::Impl final : public Backend {
 public:
  /// Starts without a communicator.
  Impl(const std::shared_ptr<World::Impl>& world, std::vector<int> ranks, std::string name);
  ~Impl() override { close(); }

  const std::vector<int>& ranks() const { return ranks_; }
  const std::string& name() const { return name_; }
  /// Throws CommError if it is gone.
  std::shared_ptr<World::Impl> world() const;
  /// Makes it a stateless group, which closes its world with itself.
  void own(std::unique_ptr<World> world) { own_world_ = std::move(world); }

  void hold(std::shared_ptr<Communicator> communicator);
  /// Null if it holds none.
  std::shared_ptr<Communicator> communicator() const;
  /// Returns whether it held one. Calls will say that the group is in `state`.
  bool release(const char* state);
  void close();

  template <typename Body>
  void run(const Call& call, const Body& body) {
    if (call.tensor != nullptr) check_reach(*call.tensor);
    const std::lock_guard lock(call_mutex_);
    held().run(name_, number_, call, body);
  }

  /// These throw InvalidArgument.
  void check_member(int member) const;
  void check_peer(int peer) const;
  static void check_view(const TensorView& view);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(ranks_.size()); }
  void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) override;
  void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) override;
  void all_gather(Views outputs, const TensorView& input) override;
  void gather(Views outputs, const TensorView& input, int root) override;
  void all_to_all(Views outputs, Views inputs) override;
  void broadcast(const TensorView& tensor, int root) override;
  void barrier() override;
  void send(const TensorView& tensor, int peer) override;
  void recv(const TensorView& tensor, int peer) override;
  void abort() noexcept override;
  Device device() const override { return device_; }
  std::shared_ptr<void> allocate(size_t bytes) override;
  void synchronize() override;

 private:
  /// For a caller that has the call mutex. Throws CommError if there is none.
  Communicator& held() const;
  void check_reach(const TensorView& view) const;
  /// Checks a list with a view for each member.
  void check_shares(Views shares) const;

  std::vector<int> ranks_;
  int rank_;
  std::string name_;
  std::atomic<Device> device_;
  std::weak_ptr<World::Impl> world_;
  std::unique_ptr<World> own_world_;

  /// Held during a call.
  std::mutex call_mutex_;
  /// Never held while waiting for a peer. Changing what follows takes both mutexes.
  mutable std::mutex state_mutex_;
  std::shared_ptr<Communicator> communicator_;
  /// Among the groups that share the communicator.
  int number_ = 0;
  const char* state_ = "not made yet";
};

}  // namespace lockstep::comm
