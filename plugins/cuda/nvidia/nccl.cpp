#include "nvidia/nvidia.h"

#ifdef LOCKSTEP_HAS_NCCL
#include <nccl.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace lockstep::gpu {
namespace {

struct NcclApi {
  SharedLibrary library{"libnccl.so.2"};
  LOCKSTEP_IMPORT(ncclGetVersion);
  LOCKSTEP_IMPORT(ncclGetErrorString);
  LOCKSTEP_IMPORT(ncclGetUniqueId);
  LOCKSTEP_IMPORT(ncclCommInitRankConfig);
  LOCKSTEP_IMPORT(ncclCommGetAsyncError);
  LOCKSTEP_IMPORT(ncclCommFinalize);
  LOCKSTEP_IMPORT(ncclCommAbort);
  LOCKSTEP_IMPORT(ncclGroupStart);
  LOCKSTEP_IMPORT(ncclGroupEnd);
  LOCKSTEP_IMPORT(ncclSend);
  LOCKSTEP_IMPORT(ncclRecv);
};

// The communicator never blocks, not even while it connects, so that an abort can end any wait.
class NcclLink final : public Link {
 public:
  NcclLink(const Context& context, cudaStream_t stream, const BackendRequest& request)
      : context_(context), stream_(stream), rank_(request.rank) {
    // Earlier ones free a communicator's buffers under the graphs that still use them.
    int version = 0;
    require(api_.ncclGetVersion(&version));
    if (version < NCCL_VERSION(2, 26, 0))
      throw InvalidArgument("several GPUs need NCCL 2.26 or later, not " + std::to_string(version));
    // Or NCCL would keep hold of the memory that a graph sends, and sleep could not free it.
    ::setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);

    const Context::Scope scope(context_);
    ncclUniqueId id{};
    if (rank_ == 0) {
      require(api_.ncclGetUniqueId(&id));
      request.store->set("nccl", {id.internal, sizeof id.internal});
    } else {
      request.store->get("nccl").copy(id.internal, sizeof id.internal);
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    require(api_.ncclCommInitRankConfig(&communicator_, request.size, id, rank_, &config));
  }

  // Peers get a moment to take what is still on its way. ncclCommDestroy() could wait for ever.
  ~NcclLink() override {
    const Context::Scope scope(context_);
    if (status() == ncclSuccess) api_.ncclCommFinalize(communicator_);
    for (int tries = 0; tries < 2000 && status() == ncclInProgress; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    close();
  }

  bool is_queued() const override { return true; }

  void exchange(Messages sent, Messages received) override {
    const Context::Scope scope(context_);
    await_readiness();
    queue(sent, received);
    await_readiness();  // Only then is the work in the stream, ahead of what follows.
  }

  std::optional<std::string> failure() override {
    // A call that holds the communicator reports its own errors.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    const ncclResult_t result = status();
    if (result == ncclSuccess || result == ncclInProgress) return std::nullopt;
    return describe(result);
  }

  void abort() noexcept override { close(); }

 private:
  std::string describe(ncclResult_t result) const {
    if (is_closed_) return "the backend was aborted";
    return std::string("NCCL failed: ") + api_.ncclGetErrorString(result);
  }

  void require(ncclResult_t result) const {
    if (result != ncclSuccess && result != ncclInProgress) throw CommError(describe(result));
  }

  ncclResult_t status() const {
    if (is_closed_) return ncclInvalidUsage;
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = api_.ncclCommGetAsyncError(communicator_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  void await_readiness() {
    for (;; std::this_thread::yield()) {
      const std::lock_guard lock(mutex_);
      const ncclResult_t result = status();
      if (result != ncclInProgress) return require(result);
    }
  }

  void queue(Messages sent, Messages received) {
    const std::lock_guard lock(mutex_);
    require(status());
    std::vector<ncclResult_t> results = {api_.ncclGroupStart()};
    for (int peer = 0; peer < std::ssize(sent); ++peer) {
      if (const auto bytes = sent[peer]; peer != rank_ && !bytes.empty()) {
        results.push_back(
            api_.ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, communicator_, stream_));
      }
      if (const auto bytes = received[peer]; peer != rank_ && !bytes.empty()) {
        results.push_back(
            api_.ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, communicator_, stream_));
      }
    }
    results.push_back(api_.ncclGroupEnd());
    for (const ncclResult_t result : results) require(result);
  }

  // A call that keeps the communicator for long is stuck behind a full stream, which only the
  // abort can free.
  void close() noexcept {
    if (is_closed_.exchange(true)) return;
    static_cast<void>(std::unique_lock(mutex_, std::chrono::seconds(1)));
    const Context::Scope scope(context_);
    api_.ncclCommAbort(communicator_);
  }

  NcclApi api_;
  Context context_;
  cudaStream_t stream_;
  int rank_;
  ncclComm_t communicator_ = nullptr;
  std::timed_mutex mutex_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace

std::unique_ptr<Link> connect_nccl(const Context& context, cudaStream_t stream,
                                   const BackendRequest& request) {
  return std::make_unique<NcclLink>(context, stream, request);
}

}  // namespace lockstep::gpu
#else

std::unique_ptr<lockstep::gpu::Link> lockstep::gpu::connect_nccl(const Context&, cudaStream_t,
                                                                 const BackendRequest&) {
  throw InvalidArgument("several GPUs need NCCL; install its headers, and build Lockstep again");
}
#endif
