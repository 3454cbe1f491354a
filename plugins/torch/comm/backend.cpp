// The library's collectives on a c10d backend. Ours take strided views and uneven shares, so each
// call packs its views into one tensor, of which c10d only moves the bytes. Reductions are then
// done in rank order, which gives every dtype and operation on every vendor the bits of `shm`.

#include "comm/backend.h"

#include <algorithm>
#include <mutex>

#include "arithmetic.h"
#include "comm/watchdog.h"
#include "vendor.h"
#include "views.h"

namespace lockstep::aten {
namespace {

// Every piece starts where any dtype can.
int64_t padded_bytes(const TensorView& view) { return round_up(view.nbytes(), 16); }

// Tensors like the views, laid end to end in one tensor of bytes.
struct Packed {
  Packed(Backend::Views views, const at::Device& device, int64_t least_bytes = 0) {
    for (const TensorView& view : views) sizes.push_back(std::max(padded_bytes(view), least_bytes));
    bytes = at::empty({sum_of(sizes)}, at::device(device).dtype(at::kChar));
    int64_t offset = 0;
    for (const TensorView& view : views) {
      const at::Tensor own = bytes.narrow(0, offset, static_cast<int64_t>(view.nbytes()));
      offset += sizes[pieces.size()];
      pieces.push_back(own.view(to_scalar_type(view.dtype)).view(to_sizes(view.shape)));
    }
  }

  static Packed copy_of(Backend::Views views, const at::Device& device, int64_t least_bytes = 0) {
    Packed packed(views, device, least_bytes);
    for (size_t i = 0; i < views.size(); ++i) {
      if (views[i].numel() > 0) packed.pieces[i].copy_(read_view(views[i]));
    }
    return packed;
  }

  void write_to(Backend::Views views) const {
    for (size_t i = 0; i < views.size(); ++i) write_view(views[i], pieces[i]);
  }

  at::Tensor bytes;
  std::vector<int64_t> sizes;
  std::vector<at::Tensor> pieces;
};

// 16-bit floats are folded in float32, and rounded once.
at::Tensor fold(const std::vector<at::Tensor>& terms, ReduceOp op) {
  const at::ScalarType type = terms.front().scalar_type();
  at::Tensor total = terms.front().to(at::isReducedFloatingType(type) ? at::kFloat : type);
  for (const at::Tensor& term : std::span(terms).subspan(1)) {
    switch (op) {
      case ReduceOp::kSum: total = total + term; break;
      case ReduceOp::kProduct: total = total * term; break;
      case ReduceOp::kMin: total = total.minimum(term); break;
      case ReduceOp::kMax: total = total.maximum(term); break;
    }
  }
  return total.to(type);
}

class TorchBackend final : public Backend {
 public:
  TorchBackend(const BackendRequest& request, const Accelerator& accelerator)
      : request_(request), accelerator_(accelerator) {
    for (const auto& [key, value] : request.options) {
      if (key == "buffer_size") continue;  // It has no staging memory of a fixed size.
      throw InvalidArgument(c10::str("the backend ", request.name, " has no option ", key));
    }
    // An engine makes no call on a group of one, and a communicator costs time and memory.
    if (size() > 1) link();
  }

  int rank() const override { return request_.rank; }
  int size() const override { return request_.size; }
  Device device() const override { return to_device(accelerator_.device()); }

  void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) override {
    call([&] {
      const at::Tensor terms = read_view(input).flatten();
      const std::vector<int64_t> shares = even_shares(terms.numel(), size());
      const at::Tensor own = reduce_shares(split_view(terms, 0, shares), op);
      const at::Tensor all = own.new_empty(terms.sizes());
      gather_shares(split_view(all, 0, shares), view_of(own));
      write_view(output, all.view(to_sizes(output.shape)));
    });
  }

  void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) override {
    call([&] { write_view(output, reduce_shares(inputs, op)); });
  }

  void all_gather(Views outputs, const TensorView& input) override {
    call([&] { gather_shares(outputs, input); });
  }

  void gather(Views outputs, const TensorView& input, int root) override {
    const std::vector nothing(size(), TensorView::contiguous(nullptr, input.dtype, {0}));
    std::vector<TensorView> inputs = nothing;
    inputs[root] = input;
    all_to_all(rank() == root ? outputs : nothing, inputs);
  }

  void all_to_all(Views outputs, Views inputs) override {
    call([&] { exchange(outputs, inputs).write_to(outputs); });
  }

  void broadcast(const TensorView& tensor, int root) override {
    c10d::BroadcastOptions options;
    options.rootRank = root;
    transfer(tensor, /*is_source=*/rank() == root,
             [&](c10d::Backend& group, auto& bytes) { return group.broadcast(bytes, options); });
  }

  void send(const TensorView& tensor, int peer) override {
    transfer(tensor, /*is_source=*/true,
             [&](c10d::Backend& group, auto& bytes) { return group.send(bytes, peer, /*tag=*/0); });
  }

  void recv(const TensorView& tensor, int peer) override {
    transfer(tensor, /*is_source=*/false,
             [&](c10d::Backend& group, auto& bytes) { return group.recv(bytes, peer, /*tag=*/0); });
  }

  void barrier() override {
    if (size() == 1) return;
    int8_t byte = 0;
    const std::vector views(size(), TensorView::contiguous(&byte, Dtype::kI8, {1}));
    all_gather(views, views.front());
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const auto owner = std::make_shared<at::Tensor>(accelerator_.run(
        [&] { return at::empty({static_cast<int64_t>(bytes)}, accelerator_.options(at::kByte)); }));
    return {owner, owner->data_ptr()};
  }

  void synchronize() override {
    accelerator_.run([&] { accelerator_.synchronize(); });
    if (watchdog_) watchdog_->check();
  }

  void abort() noexcept override {
    const std::lock_guard lock(mutex_);
    if (watchdog_) watchdog_->abort();
  }

 private:
  Watchdog& link() {
    if (watchdog_) return *watchdog_;
    const auto connect = [request = request_, accelerator = accelerator_] {
      const bool is_vendors = request.name == vendor().backend && vendor().connect != nullptr;
      return accelerator.run([&] {
        return is_vendors ? vendor().connect(request, accelerator) : connect_gloo(request);
      });
    };
    const std::lock_guard lock(mutex_);
    return watchdog_.emplace(connect, request_.timeout);
  }

  // A copy to the host waits for the stream, which an abort lets go on with wrong results.
  void call(const std::function<void()>& action) {
    accelerator_.run(action);
    if (watchdog_) watchdog_->check();
  }

  Packed exchange(Views like_outputs, Views inputs) {
    Packed sent = Packed::copy_of(inputs, link().device());
    Packed arrived(like_outputs, link().device());
    link().run([&](c10d::Backend& group) {
      return group.alltoall_base(arrived.bytes, sent.bytes, arrived.sizes, sent.sizes);
    });
    return arrived;
  }

  at::Tensor reduce_shares(Views inputs, ReduceOp op) {
    return fold(exchange(std::vector(size(), inputs[rank()]), inputs).pieces, op);
  }

  // c10d wants equal shares, so all are padded to the largest.
  void gather_shares(Views outputs, const TensorView& input) {
    const int64_t largest = padded_bytes(std::ranges::max(outputs, {}, &TensorView::nbytes));
    if (largest == 0) return;
    Packed sent = Packed::copy_of({&input, 1}, link().device(), largest);
    Packed arrived(outputs, link().device(), largest);
    link().run(
        [&](c10d::Backend& group) { return group._allgather_base(arrived.bytes, sent.bytes); });
    arrived.write_to(outputs);
  }

  // For the calls that take one tensor, and either read or write it.
  template <typename Start>
  void transfer(const TensorView& tensor, bool is_source, const Start& start) {
    if (tensor.numel() == 0) return;
    const Views views(&tensor, 1);
    call([&] {
      const at::Device& place = link().device();
      const Packed packed = is_source ? Packed::copy_of(views, place) : Packed(views, place);
      std::vector<at::Tensor> bytes{packed.bytes};
      link().run([&](c10d::Backend& group) { return start(group, bytes); });
      if (!is_source) packed.write_to(views);
    });
  }

  BackendRequest request_;
  Accelerator accelerator_;
  std::mutex mutex_;  // For abort(), which comes from another thread.
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendRequest& request,
                                      const Accelerator& accelerator) {
  if (request.name != vendor().backend && request.name != kGloo) return nullptr;
  return std::make_unique<TorchBackend>(request, accelerator);
}

}  // namespace lockstep::aten
