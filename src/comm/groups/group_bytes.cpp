// A group's calls on byte strings and named tensors. Each sends lengths first, and then the bytes.

#include "base/error.h"
#include "base/wire.h"
#include "comm/groups/group_impl.h"
#include "lockstep/comm/group.h"
#include "tensor/copy.h"

namespace lockstep::comm {
namespace {

TensorView view_of(std::string_view bytes) {
  return TensorView::contiguous(bytes.data(), Dtype::kU8, {std::ssize(bytes)});
}

TensorView view_of(const int64_t& length) {
  return TensorView::contiguous(&length, Dtype::kI64, {1});
}

template <typename T>
std::vector<TensorView> views_of(const std::vector<T>& items) {
  std::vector<TensorView> views;
  views.reserve(items.size());
  for (const T& item : items) views.push_back(view_of(item));
  return views;
}

std::string broadcast(Group::Impl& group, Cargo cargo, std::string_view bytes, int src) {
  group.check_member(src);
  std::string result(group.rank() == src ? bytes : "");
  group.run({.op = Op::kBroadcast, .cargo = cargo, .member = src}, [&](Backend& backend) {
    int64_t length = std::ssize(result);
    backend.broadcast(view_of(length), src);
    result.resize(length);
    backend.broadcast(view_of(result), src);
  });
  return result;
}

/// Gathers to all members if there is no `dst`.
std::vector<std::string> gather(Group::Impl& group, Cargo cargo, std::string_view bytes,
                                std::optional<int> dst) {
  if (dst) group.check_member(*dst);
  const bool receives = !dst || group.rank() == *dst;
  std::vector<int64_t> lengths(receives ? group.size() : 0);
  std::vector<std::string> results(lengths.size());
  const Call call{.op = dst ? Op::kGather : Op::kAllGather, .cargo = cargo, .member = dst};
  group.run(call, [&](Backend& backend) {
    const auto collect = [&](Backend::Views outputs, const TensorView& input) {
      dst ? backend.gather(outputs, input, *dst) : backend.all_gather(outputs, input);
    };
    const int64_t length = std::ssize(bytes);
    collect(views_of(lengths), view_of(length));
    for (size_t i = 0; i < results.size(); ++i) results[i].resize(lengths[i]);
    collect(views_of(results), view_of(bytes));
  });
  return results;
}

void send(Group::Impl& group, Cargo cargo, std::string_view bytes, int dst) {
  group.check_peer(dst);
  group.run({.op = Op::kSend, .cargo = cargo, .member = dst}, [&](Backend& backend) {
    const int64_t length = std::ssize(bytes);
    backend.send(view_of(length), dst);
    backend.send(view_of(bytes), dst);
  });
}

std::string recv(Group::Impl& group, Cargo cargo, int src) {
  group.check_peer(src);
  std::string result;
  group.run({.op = Op::kRecv, .cargo = cargo, .member = src}, [&](Backend& backend) {
    int64_t length = 0;
    backend.recv(view_of(length), src);
    result.resize(length);
    backend.recv(view_of(result), src);
  });
  return result;
}

struct PackedTensor {
  Dtype dtype = Dtype::kF32;
  std::vector<int64_t> shape;
  std::string bytes;
};

using PackedDict = std::map<std::string, PackedTensor>;

std::string encode(const TensorViewDict& tensors) {
  PackedDict packed;
  for (const auto& [name, view] : tensors) {
    Group::Impl::check_view(view);
    if (!view.device.is_host()) {
      fail<InvalidArgument>("named tensors travel from host memory, but one is on {}",
                            to_string(view.device));
    }
    std::string bytes(view.nbytes(), '\0');
    pack(view, 0, bytes.size(), reinterpret_cast<std::byte*>(bytes.data()));
    packed[name] = {view.dtype, {view.shape.begin(), view.shape.end()}, std::move(bytes)};
  }
  return wire::encode(packed);
}

TensorDict decode(std::string_view message) {
  TensorDict tensors;
  for (const auto& [name, packed] : wire::decode<PackedDict>(message)) {
    const Tensor& tensor = tensors[name] = Tensor::empty(packed.dtype, Shape(packed.shape));
    check_invariant(tensor.nbytes() == packed.bytes.size(), "a tensor's bytes fit its shape");
    unpack(reinterpret_cast<const std::byte*>(packed.bytes.data()), tensor, 0, tensor.nbytes());
  }
  return tensors;
}

}  // namespace

std::string Group::broadcast_bytes(std::string_view bytes, int src) {
  return comm::broadcast(*impl_, Cargo::kBytes, bytes, src);
}

std::vector<std::string> Group::all_gather_bytes(std::string_view bytes) {
  return comm::gather(*impl_, Cargo::kBytes, bytes, std::nullopt);
}

std::vector<std::string> Group::gather_bytes(std::string_view bytes, int dst) {
  return comm::gather(*impl_, Cargo::kBytes, bytes, dst);
}

void Group::send_bytes(std::string_view bytes, int dst) {
  comm::send(*impl_, Cargo::kBytes, bytes, dst);
}

std::string Group::recv_bytes(int src) { return comm::recv(*impl_, Cargo::kBytes, src); }

TensorDict Group::broadcast_tensors(const TensorViewDict& tensors, int src) {
  const std::string message = rank() == src ? encode(tensors) : "";
  return decode(comm::broadcast(*impl_, Cargo::kTensors, message, src));
}

std::vector<TensorDict> Group::gather_tensors(const TensorViewDict& tensors, int dst) {
  std::vector<TensorDict> results;
  for (const std::string& message : comm::gather(*impl_, Cargo::kTensors, encode(tensors), dst)) {
    results.push_back(decode(message));
  }
  return results;
}

void Group::send_tensors(const TensorViewDict& tensors, int dst) {
  comm::send(*impl_, Cargo::kTensors, encode(tensors), dst);
}

TensorDict Group::recv_tensors(int src) { return decode(comm::recv(*impl_, Cargo::kTensors, src)); }

}  // namespace lockstep::comm
