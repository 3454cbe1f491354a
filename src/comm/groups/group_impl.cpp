#include "comm/groups/group_impl.h"

#include <algorithm>

#include "base/error.h"
#include "comm/world/world.h"
#include "tensor/reduce.h"

namespace lockstep::comm {
namespace {

void check_alike(const TensorView& output, const TensorView& input) {
  Group::Impl::check_view(output);
  Group::Impl::check_view(input);
  if (output.dtype != input.dtype || output.shape != input.shape) {
    fail<InvalidArgument>("this member's own share is {} in one argument and {} in the other",
                          describe(output), describe(input));
  }
}

}  // namespace

Group::Impl::Impl(const std::shared_ptr<World::Impl>& world, std::vector<int> ranks,
                  std::string name)
    : ranks_(std::move(ranks)),
      rank_(static_cast<int>(std::ranges::find(ranks_, world->watcher().rank()) - ranks_.begin())),
      name_(std::move(name)),
      world_(world) {}

std::shared_ptr<World::Impl> Group::Impl::world() const {
  if (std::shared_ptr<World::Impl> alive = world_.lock()) return alive;
  fail<CommError>("the world of group {} is closed", name_);
}

void Group::Impl::hold(std::shared_ptr<Communicator> communicator) {
  const int number = communicator->enrol(name_);
  const std::lock_guard state(state_mutex_);
  const std::lock_guard call(call_mutex_);
  number_ = number;
  device_ = communicator->device();
  communicator_ = std::move(communicator);
}

std::shared_ptr<Communicator> Group::Impl::communicator() const {
  const std::lock_guard state(state_mutex_);
  return communicator_;
}

bool Group::Impl::release(const char* state) {
  const std::lock_guard state_lock(state_mutex_);
  const auto call_lock = lock_out_callers(call_mutex_, [&] {
    if (!communicator_) return;
    communicator_->interrupt(fmt::format("group {} was {} during a call", name_, state));
  });
  state_ = state;
  return std::exchange(communicator_, nullptr) != nullptr;
}

void Group::Impl::close() {
  if (own_world_) own_world_->close();
  release("closed");
}

void Group::Impl::abort() noexcept {
  if (const auto current = communicator()) current->interrupt("the group was aborted on this rank");
}

std::shared_ptr<void> Group::Impl::allocate(size_t bytes) {
  const std::lock_guard lock(call_mutex_);
  std::shared_ptr<void> memory;
  held().supervise(name_, [&](Backend& backend) { memory = backend.allocate(bytes); });
  return memory;
}

void Group::Impl::synchronize() {
  if (device().is_host()) return;
  const std::lock_guard lock(call_mutex_);
  held().supervise(name_, [](Backend& backend) { backend.synchronize(); });
}

Communicator& Group::Impl::held() const {
  if (!communicator_) fail<CommError>("group {} is {}", name_, state_);
  return *communicator_;
}

void Group::Impl::check_reach(const TensorView& view) const {
  if (device().reaches(view.device)) return;
  fail<InvalidArgument>("a tensor is on {}, but the backend of group {} works on {}",
                        to_string(view.device), name_, to_string(device()));
}

void Group::Impl::check_member(int member) const {
  if (member < 0 || member >= size()) {
    fail<InvalidArgument>("group {} has the members 0 to {}, and no member {}", name_, size() - 1,
                          member);
  }
}

void Group::Impl::check_peer(int peer) const {
  check_member(peer);
  if (peer == rank_) fail<InvalidArgument>("member {} cannot be its own peer", peer);
}

void Group::Impl::check_view(const TensorView& view) {
  if (view.strides.ndim() != view.ndim()) {
    fail<InvalidArgument>("a tensor of shape {} has the strides {}", to_string(view.shape),
                          to_string(view.strides));
  }
  if (std::ranges::any_of(view.shape, [](int64_t extent) { return extent < 0; })) {
    fail<InvalidArgument>("the shape {} has a negative extent", to_string(view.shape));
  }
  if (view.data == nullptr && view.numel() > 0) {
    fail<InvalidArgument>("a tensor of shape {} has no memory", to_string(view.shape));
  }
}

void Group::Impl::check_shares(Views shares) const {
  if (std::ssize(shares) != size()) {
    fail<InvalidArgument>("group {} has {} members, but a list has {} tensors", name_, size(),
                          shares.size());
  }
  for (const TensorView& share : shares) {
    check_view(share);
    check_reach(share);
  }
}

void Group::Impl::all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) {
  check_alike(output, input);
  check_reach(output);
  check_reducible(input.dtype);
  run({.op = Op::kAllReduce, .tensor = &input, .shapes = fingerprint(input), .reduction = op},
      [&](Backend& backend) { backend.all_reduce(output, input, op); });
}

void Group::Impl::reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) {
  check_shares(inputs);
  check_alike(output, inputs[rank_]);
  check_reducible(output.dtype);
  run({.op = Op::kReduceScatter, .tensor = &output, .shapes = fingerprint(inputs), .reduction = op},
      [&](Backend& backend) { backend.reduce_scatter(output, inputs, op); });
}

void Group::Impl::all_gather(Views outputs, const TensorView& input) {
  check_shares(outputs);
  check_alike(outputs[rank_], input);
  run({.op = Op::kAllGather, .tensor = &input, .shapes = fingerprint(outputs)},
      [&](Backend& backend) { backend.all_gather(outputs, input); });
}

void Group::Impl::gather(Views outputs, const TensorView& input, int root) {
  check_member(root);
  check_view(input);
  if (rank_ == root) {
    check_shares(outputs);
    check_alike(outputs[rank_], input);
  }
  run({.op = Op::kGather, .tensor = &input, .member = root},
      [&](Backend& backend) { backend.gather(rank_ == root ? outputs : Views(), input, root); });
}

void Group::Impl::all_to_all(Views outputs, Views inputs) {
  check_shares(outputs);
  check_shares(inputs);
  check_alike(outputs[rank_], inputs[rank_]);
  run({.op = Op::kAllToAll, .tensor = &inputs[rank_]},
      [&](Backend& backend) { backend.all_to_all(outputs, inputs); });
}

void Group::Impl::broadcast(const TensorView& tensor, int root) {
  check_member(root);
  check_view(tensor);
  run({.op = Op::kBroadcast, .tensor = &tensor, .shapes = fingerprint(tensor), .member = root},
      [&](Backend& backend) { backend.broadcast(tensor, root); });
}

void Group::Impl::barrier() {
  run({.op = Op::kBarrier}, [](Backend& backend) { backend.barrier(); });
}

void Group::Impl::send(const TensorView& tensor, int peer) {
  check_peer(peer);
  check_view(tensor);
  run({.op = Op::kSend, .tensor = &tensor, .member = peer},
      [&](Backend& backend) { backend.send(tensor, peer); });
}

void Group::Impl::recv(const TensorView& tensor, int peer) {
  check_peer(peer);
  check_view(tensor);
  run({.op = Op::kRecv, .tensor = &tensor, .member = peer},
      [&](Backend& backend) { backend.recv(tensor, peer); });
}

}  // namespace lockstep::comm
