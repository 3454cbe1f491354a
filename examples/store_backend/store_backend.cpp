// The backend "store", which sends every tensor through the job's key-value store. That is slow,
// and a tensor must stay under 8 MiB, but it shows all that a backend has to do. A real one would
// use the store only to connect, and forward each call to its device's library.

#include "store_backend.h"

#include <lockstep/comm/group.h>
#include <lockstep/error.h>
#include <lockstep/plugin/host_ops.h>

#include <string>
#include <vector>

namespace {

using namespace lockstep;

class StoreBackend final : public Backend {
 public:
  explicit StoreBackend(const BackendRequest& request)
      : request_(request), sent_(request.size), received_(request.size) {
    for (const auto& [key, value] : request.options) {
      if (key != "buffer_size") throw InvalidArgument("the backend store has no option " + key);
    }
  }

  int rank() const override { return request_.rank; }
  int size() const override { return request_.size; }

  void send(const TensorView& tensor, int peer) override {
    std::string bytes(tensor.nbytes(), '\0');
    host_ops::copy(tensor, TensorView::contiguous(bytes.data(), tensor.dtype, tensor.shape));
    request_.store->set(key(rank(), peer, sent_[peer]++), bytes);
  }

  void recv(const TensorView& tensor, int peer) override {
    const std::string name = key(peer, rank(), received_[peer]++);
    const std::string bytes = request_.store->get(name);
    request_.store->remove(name);
    if (bytes.size() != tensor.nbytes()) throw CommError("a tensor of another size has arrived");
    host_ops::copy(TensorView::contiguous(bytes.data(), tensor.dtype, tensor.shape), tensor);
  }

  void all_to_all(Views outputs, Views inputs) override {
    for (int peer = 0; peer < size(); ++peer) send(inputs[peer], peer);
    for (int peer = 0; peer < size(); ++peer) recv(outputs[peer], peer);
  }

  void all_gather(Views outputs, const TensorView& input) override {
    all_to_all(outputs, std::vector(size(), input));
  }

  void gather(Views outputs, const TensorView& input, int root) override {
    send(input, root);
    for (int peer = 0; peer < std::ssize(outputs); ++peer) recv(outputs[peer], peer);
    barrier();
  }

  void broadcast(const TensorView& tensor, int root) override {
    for (int peer = 0; rank() == root && peer < size(); ++peer) send(tensor, peer);
    recv(tensor, root);
    barrier();
  }

  void barrier() override {
    const std::vector nothing(size(), TensorView::contiguous(nullptr, Dtype::kU8, {0}));
    all_to_all(nothing, nothing);
  }

  void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) override {
    std::vector<comm::Tensor> storage(size());
    for (comm::Tensor& term : storage) term = comm::Tensor::empty(output.dtype, output.shape);
    const std::vector<TensorView> terms(storage.begin(), storage.end());
    all_to_all(terms, inputs);
    host_ops::reduce(terms, terms[0], op);
    host_ops::copy(terms[0], output);
  }

  void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) override {
    reduce_scatter(output, std::vector(size(), input), op);
  }

  // The only wait here is in the store, and the library ends that itself.
  void abort() noexcept override {}

 private:
  static std::string key(int from, int to, int64_t number) {
    return std::to_string(from) + ">" + std::to_string(to) + "#" + std::to_string(number);
  }

  BackendRequest request_;
  std::vector<int64_t> sent_;
  std::vector<int64_t> received_;
};

}  // namespace

std::unique_ptr<Backend> make_store_backend(const BackendRequest& request) {
  return std::make_unique<StoreBackend>(request);
}
