// The library's collectives, each made of one exchange of bytes. Reductions are done on the host in
// rank order, which gives them the bits of `shm`; a model's step has none.

#include "peers/backend.h"

#include <lockstep/plugin/host_ops.h>

#include <set>

#include "peers/store_link.h"
#include "peers/watchdog.h"
#include "runtime/tensor_io.h"

namespace lockstep::gpu {
namespace {

using Bytes = std::span<std::byte>;

// NCCL refuses two ranks on one GPU, so their bytes go by way of the host.
class SharedDeviceLink final : public StoreLink {
 public:
  SharedDeviceLink(Stream& stream, const BackendRequest& request)
      : StoreLink(request), stream_(stream) {}

  void exchange(Messages sent, Messages received) override {
    std::vector<std::vector<std::byte>> memory;
    const auto like = [&memory](Messages messages) {
      std::vector<Bytes> copies;
      for (const Bytes message : messages) copies.emplace_back(memory.emplace_back(message.size()));
      return copies;
    };
    const std::vector<Bytes> outgoing = like(sent);
    const std::vector<Bytes> incoming = like(received);
    for (size_t peer = 0; peer < sent.size(); ++peer) {
      if (!sent[peer].empty()) stream_.download(outgoing[peer], sent[peer].data());
    }
    StoreLink::exchange(outgoing, incoming);
    for (size_t peer = 0; peer < sent.size(); ++peer)
      stream_.upload(received[peer].data(), incoming[peer]);
  }

 private:
  Stream& stream_;
};

// By UUID, since each process may number its devices in its own way.
bool share_a_device(const Driver& driver, const BackendRequest& request) {
  request.store->set("device/" + std::to_string(request.rank), driver.properties().uuid);
  std::set<std::string> devices;
  for (int member = 0; member < request.size; ++member) {
    try {
      devices.insert(request.store->get("device/" + std::to_string(member)));
    } catch (const CommError& error) {
      throw CommError("member " + std::to_string(member) + " did not connect: " + error.what());
    }
  }
  return std::ssize(devices) < request.size;
}

class DeviceBackend final : public Backend {
 public:
  DeviceBackend(std::shared_ptr<Stream> stream, const BackendRequest& request)
      : stream_(std::move(stream)), io_(stream_), rank_(request.rank), size_(request.size) {
    for (const auto& [key, value] : request.options) {
      if (key == "buffer_size") continue;  // It has no staging memory of a fixed size.
      throw InvalidArgument("the backend " + request.name + " has no option " + key);
    }
    if (size_ == 1) return;
    std::unique_ptr<Link> link = share_a_device(stream_->driver(), request)
                                     ? std::make_unique<SharedDeviceLink>(*stream_, request)
                                     : stream_->driver().connect(request);
    watchdog_.emplace(stream_, std::move(link), request);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Device device() const override { return io_.device(); }

  void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) override {
    reduce_scatter(output, std::vector(size_, input), op);
  }

  void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) override {
    std::vector<std::vector<std::byte>> memory(size_, std::vector<std::byte>(output.nbytes()));
    std::vector<TensorView> terms;
    terms.reserve(size_);
    for (const auto& term : memory)
      terms.push_back(TensorView::contiguous(term.data(), output.dtype, output.shape));
    all_to_all(terms, inputs);
    host_ops::reduce(terms, terms.front(), op);
    io_.copy(terms.front(), output);
  }

  void all_gather(Views outputs, const TensorView& input) override {
    all_to_all(outputs, std::vector(size_, input));
  }

  void gather(Views outputs, const TensorView& input, int root) override {
    all_to_all(rank_ == root ? outputs : Views(nothing()), only(root, input));
  }

  void broadcast(const TensorView& tensor, int root) override {
    all_to_all(only(root, tensor), rank_ == root ? std::vector(size_, tensor) : nothing());
  }

  void send(const TensorView& tensor, int peer) override {
    all_to_all(nothing(), only(peer, tensor));
  }

  void recv(const TensorView& tensor, int peer) override {
    all_to_all(only(peer, tensor), nothing());
  }

  void barrier() override {
    int8_t byte = 0;
    const std::vector views(size_, TensorView::contiguous(&byte, Dtype::kI8, {1}));
    all_to_all(views, views);
    staging_.reset();
    io_.free_staging();
  }

  void all_to_all(Views outputs, Views inputs) override {
    const Stream::Blocking blocking(*stream_);
    std::byte* place = make_room(outputs, inputs);
    const std::vector<Bytes> sent = lay_out(inputs, place);
    const std::vector<Bytes> received = lay_out(outputs, place);
    for (int peer = 0; peer < size_; ++peer) {
      if (is_staged(inputs, peer)) io_.copy(inputs[peer], view_like(inputs[peer], sent[peer]));
    }
    if (watchdog_) watchdog_->exchange(sent, received);
    if (outputs[rank_].data != inputs[rank_].data) io_.copy(inputs[rank_], outputs[rank_]);
    for (int peer = 0; peer < size_; ++peer) {
      if (is_staged(outputs, peer))
        io_.copy(view_like(outputs[peer], received[peer]), outputs[peer]);
    }
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const std::shared_ptr<Mapping> owner = Mapping::allocate(stream_, bytes);
    return {owner, owner->data()};
  }

  void synchronize() override { stream_->synchronize(); }

  void abort() noexcept override {
    if (watchdog_) watchdog_->abort();
  }

 private:
  std::vector<TensorView> nothing() const {
    return {static_cast<size_t>(size_), TensorView::contiguous(nullptr, Dtype::kU8, {0})};
  }

  std::vector<TensorView> only(int member, const TensorView& view) const {
    std::vector<TensorView> views = nothing();
    views[member] = view;
    return views;
  }

  bool is_staged(Views views, int peer) const {
    const TensorView& view = views[peer];
    return peer != rank_ && view.numel() > 0 && !(io_.is_here(view) && view.is_contiguous());
  }

  TensorView view_like(const TensorView& view, Bytes bytes) const {
    return io_.view_of(bytes.data(), view.dtype, view.shape);
  }

  std::byte* make_room(Views outputs, Views inputs) {
    size_t bytes = 0;
    for (int peer = 0; peer < size_; ++peer) {
      for (const Views views : {outputs, inputs})
        bytes += is_staged(views, peer) ? round_up(views[peer].nbytes(), kAlignment) : 0;
    }
    if (bytes == 0) return nullptr;
    if (!staging_ || staging_->capacity() < bytes) staging_ = Mapping::allocate(stream_, bytes);
    return staging_->data();
  }

  // Where the link finds each view's bytes.
  std::vector<Bytes> lay_out(Views views, std::byte*& place) const {
    std::vector<Bytes> messages(size_);
    for (int peer = 0; peer < size_; ++peer) {
      const size_t bytes = views[peer].nbytes();
      if (is_staged(views, peer)) {
        messages[peer] = {std::exchange(place, place + round_up(bytes, kAlignment)), bytes};
      } else if (peer != rank_) {
        messages[peer] = {static_cast<std::byte*>(views[peer].data), bytes};
      }
    }
    return messages;
  }

  std::shared_ptr<Stream> stream_;
  TensorIo io_;
  int rank_;
  int size_;
  std::unique_ptr<Mapping> staging_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::shared_ptr<Stream>& stream,
                                      const BackendRequest& request) {
  return std::make_unique<DeviceBackend>(stream, request);
}

}  // namespace lockstep::gpu
