#include "lockstep/comm/group.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <new>
#include <numeric>

#include "base/error.h"
#include "base/range.h"
#include "comm/control/setup.h"
#include "comm/groups/group_impl.h"
#include "comm/world/world.h"

namespace lockstep::comm {
namespace {

using Extents = std::vector<int64_t>;

int checked_axis(const TensorView& input, int dim) {
  Group::Impl::check_view(input);
  if (dim < -input.ndim() || dim >= input.ndim()) {
    fail<InvalidArgument>("the dimension {} is not in [{}, {}) for a tensor of shape {}", dim,
                          -input.ndim(), input.ndim(), to_string(input.shape));
  }
  return dim < 0 ? dim + input.ndim() : dim;
}

Extents checked_sizes(Group::Sizes sizes, int members) {
  constexpr int64_t kLargest = int64_t{1} << 48;
  const auto is_extent = [](int64_t size) { return size >= 0 && size <= kLargest; };
  if (std::ssize(sizes) != members || !std::ranges::all_of(sizes, is_extent)) {
    fail<InvalidArgument>("the sizes {} are not one extent for each of {} members", sizes, members);
  }
  return {sizes.begin(), sizes.end()};
}

int64_t sum(const Extents& extents) {
  return std::accumulate(extents.begin(), extents.end(), int64_t{0});
}

Extents scatter_extents(const TensorView& input, int axis, Group::Sizes sizes, int members) {
  Extents extents(members);
  for (int i = 0; i < members; ++i) extents[i] = even_share(input.shape[axis], members, i).size();
  if (!sizes.empty()) extents = checked_sizes(sizes, members);
  if (sum(extents) != input.shape[axis]) {
    fail<InvalidArgument>("the sizes {} don't add up to dimension {} of the shape {}", sizes, axis,
                          to_string(input.shape));
  }
  return extents;
}

Extents gather_extents(const TensorView& own, int axis, Group::Sizes sizes, const Group& group) {
  Extents extents(group.size(), own.shape[axis]);
  if (!sizes.empty()) extents = checked_sizes(sizes, group.size());
  if (extents[group.rank()] != own.shape[axis]) {
    fail<InvalidArgument>("entry {} of the sizes {} is not dimension {} of this member's share, {}",
                          group.rank(), sizes, axis, to_string(own.shape));
  }
  return extents;
}

std::vector<TensorView> split(const TensorView& whole, int axis, const Extents& extents) {
  std::vector<TensorView> pieces;
  int64_t start = 0;
  for (const int64_t extent : extents) {
    pieces.push_back(whole.narrow(axis, start, extent));
    start += extent;
  }
  return pieces;
}

Shape joined_shape(Shape piece, int axis, const Extents& extents) {
  piece[axis] = sum(extents);
  return piece;
}

/// Asks each member how long, on `axis`, the piece is that it has for this one.
Extents exchange_extents(Backend& backend, const std::vector<TensorView>& pieces, int axis) {
  Extents sent;
  for (const TensorView& piece : pieces) sent.push_back(piece.shape[axis]);
  Extents received(sent.size());
  const auto entries = [ones = Extents(sent.size(), 1)](const Extents& list) {
    return split(TensorView::contiguous(list.data(), Dtype::kI64, {std::ssize(list)}), 0, ones);
  };
  backend.all_to_all(entries(received), entries(sent));
  return received;
}

size_t checked_bytes(Dtype dtype, const Shape& shape) {
  size_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      fail<InvalidArgument>("no tensor can have the shape {}", to_string(shape));
    }
  }
  return bytes;
}

/// Lies where the input does.
Tensor result_for(const TensorView& input, const Shape& shape, Backend& backend) {
  return input.device.is_host() ? Tensor::empty(input.dtype, shape)
                                : Tensor::empty(input.dtype, shape, backend);
}

std::unique_ptr<Group::Impl> make_group(const std::shared_ptr<World::Impl>& world,
                                        const std::vector<int>& ranks, const std::string& name,
                                        const GroupOptions& options) {
  auto group = std::make_unique<Group::Impl>(world, ranks, name);
  world->make(ranks, "group " + name, [&](Setup& setup) {
    const BackendChoice choice(setup, options, name);
    setup.agree_on(fmt::format("group {} on {}", name, choice.describe()));
    group->hold(world->create<Communicator>(setup, *world, choice, name));
  });
  return group;
}

}  // namespace

Tensor Tensor::empty(Dtype dtype, const Shape& shape) {
  constexpr std::align_val_t kAlignment{64};
  Tensor tensor;
  tensor.memory_ = {::operator new(checked_bytes(dtype, shape), kAlignment),
                    [](void* memory) { ::operator delete(memory, kAlignment); }};
  static_cast<TensorView&>(tensor) = contiguous(tensor.memory_.get(), dtype, shape);
  return tensor;
}

Tensor Tensor::empty(Dtype dtype, const Shape& shape, Backend& backend) {
  if (backend.device().is_host()) return empty(dtype, shape);
  Tensor tensor;
  tensor.memory_ = backend.allocate(checked_bytes(dtype, shape));
  static_cast<TensorView&>(tensor) = contiguous(tensor.memory_.get(), dtype, shape);
  tensor.device = backend.device();
  return tensor;
}

Group::Group(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Group::Group(World& world, const std::vector<int>& ranks, const std::string& name,
             const GroupOptions& options)
    : impl_(make_group(world.impl_, ranks, name, options)) {}

Group Group::sibling(const std::string& name, const GroupOptions& options) const {
  return Group(make_group(impl_->world(), ranks(), name, options));
}

Group Group::stateless(WorldOptions world_options, const GroupOptions& options) {
  auto world = std::make_unique<World>(std::move(world_options));
  std::vector<int> everybody(world->size());
  std::iota(everybody.begin(), everybody.end(), 0);
  Group group(*world, everybody, "stateless", options);
  group.impl_->own(std::move(world));
  return group;
}

Group::Group(Group&&) noexcept = default;
Group& Group::operator=(Group&&) noexcept = default;
Group::~Group() = default;

int Group::rank() const { return impl_->rank(); }
int Group::size() const { return impl_->size(); }
const std::vector<int>& Group::ranks() const { return impl_->ranks(); }
const std::string& Group::name() const { return impl_->name(); }
Backend& Group::backend() { return *impl_; }

Tensor Group::all_reduce(const TensorView& input, ReduceOp op) {
  Tensor output = result_for(input, input.shape, *impl_);
  impl_->all_reduce(output, input, op);
  impl_->synchronize();
  return output;
}

Tensor Group::all_gather(const TensorView& input, int dim, Sizes sizes) {
  const int axis = checked_axis(input, dim);
  const Extents extents = gather_extents(input, axis, sizes, *this);
  Tensor output = result_for(input, joined_shape(input.shape, axis, extents), *impl_);
  const std::vector<TensorView> shares = split(output, axis, extents);
  impl_->run({.op = Op::kAllGather, .tensor = &input, .shapes = fingerprint(shares), .dim = axis},
             [&](Backend& backend) { backend.all_gather(shares, input); });
  impl_->synchronize();
  return output;
}

std::optional<Tensor> Group::gather(const TensorView& input, int dst, int dim, Sizes sizes) {
  impl_->check_member(dst);
  const int axis = checked_axis(input, dim);
  const Extents extents = gather_extents(input, axis, sizes, *this);
  std::optional<Tensor> output;
  std::vector<TensorView> shares;
  if (rank() == dst) {
    output = result_for(input, joined_shape(input.shape, axis, extents), *impl_);
    shares = split(*output, axis, extents);
  }
  impl_->run({.op = Op::kGather, .tensor = &input, .member = dst, .dim = axis},
             [&](Backend& backend) { backend.gather(shares, input, dst); });
  impl_->synchronize();
  return output;
}

Tensor Group::reduce_scatter(const TensorView& input, int dim, ReduceOp op, Sizes sizes) {
  const int axis = checked_axis(input, dim);
  const auto shares = split(input, axis, scatter_extents(input, axis, sizes, size()));
  Tensor output = result_for(input, shares[rank()].shape, *impl_);
  const Call call{.op = Op::kReduceScatter,
                  .tensor = &input,
                  .shapes = fingerprint(shares),
                  .reduction = op,
                  .dim = axis};
  impl_->run(call, [&](Backend& backend) { backend.reduce_scatter(output, shares, op); });
  impl_->synchronize();
  return output;
}

Tensor Group::all_to_all(const TensorView& input, int scatter_dim, int gather_dim,
                         Sizes scatter_sizes, Sizes gather_sizes) {
  const int from_axis = checked_axis(input, scatter_dim);
  const int to_axis = checked_axis(input, gather_dim);
  const auto pieces =
      split(input, from_axis, scatter_extents(input, from_axis, scatter_sizes, size()));
  if (!gather_sizes.empty()) checked_sizes(gather_sizes, size());

  Tensor output;
  const Call call{.op = Op::kAllToAll, .tensor = &input, .dim = from_axis, .gather_dim = to_axis};
  impl_->run(call, [&](Backend& backend) {
    const Extents extents = exchange_extents(backend, pieces, to_axis);
    if (!gather_sizes.empty() && !std::ranges::equal(gather_sizes, extents)) {
      fail<CommError>("rank {} gave all_to_all the gather_sizes {}, but the members send it {}",
                      ranks()[rank()], gather_sizes, extents);
    }
    output = result_for(input, joined_shape(pieces[rank()].shape, to_axis, extents), backend);
    backend.all_to_all(split(output, to_axis, extents), pieces);
  });
  impl_->synchronize();
  return output;
}

void Group::broadcast(const TensorView& tensor, int src) {
  impl_->broadcast(tensor, src);
  impl_->synchronize();
}

void Group::barrier() { impl_->barrier(); }

void Group::send(const TensorView& tensor, int dst) {
  impl_->send(tensor, dst);
  impl_->synchronize();
}

void Group::recv(const TensorView& tensor, int src) {
  impl_->recv(tensor, src);
  impl_->synchronize();
}

std::string Group::backend_name() const {
  const std::shared_ptr<Communicator> communicator = impl_->communicator();
  return communicator ? communicator->backend_name() : "";
}

std::string Group::recent_calls() const {
  const std::shared_ptr<Communicator> communicator = impl_->communicator();
  return communicator ? communicator->recent_calls("") : "";
}

void Group::close() { impl_->close(); }

}  // namespace lockstep::comm
