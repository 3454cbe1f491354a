#include "server/broadcast/trainer_group.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/error.h"

namespace lockstep::server {
namespace {

constexpr std::chrono::milliseconds kRetryPause{50};
constexpr int64_t kBatchBytes = 32 << 20;
constexpr int64_t kTensorAlignment = 64;
// The engine reads one half while a receiver fills the other. Only the pages in use take memory.
constexpr int64_t kSharedBytes = 2 * Bucket::kMaxBytes;

/// The tensors that the engine gets in one call, and the broadcasts that bring them.
struct Batch {
  std::vector<NamedTensor> tensors;
  Json::Array broadcasts;
  int64_t bytes = 0;
};

Json describe_broadcast(Dtype dtype, int64_t count, int64_t offset) {
  return Json::Object{{"dtype", to_string(dtype)}, {"count", count}, {"offset", offset}};
}

std::vector<Batch> plan_batches(const Bucket& bucket, const std::byte* memory) {
  std::vector<Batch> batches;
  for (const Bucket::Tensor& tensor : bucket.tensors) {
    if (batches.empty() || (!bucket.is_flat && batches.back().bytes + tensor.bytes() > kBatchBytes))
      batches.emplace_back();
    Batch& batch = batches.back();
    const int64_t offset = (std::ssize(batches) - 1) % 2 * Bucket::kMaxBytes + batch.bytes;
    batch.tensors.push_back(
        {tensor.name, TensorView::contiguous(memory + offset, tensor.dtype, tensor.shape)});
    batch.bytes += tensor.bytes();
    if (bucket.is_flat) {
      batch.broadcasts = Json::Array(1, describe_broadcast(Dtype::kU8, batch.bytes, 0));
    } else {
      batch.broadcasts.push_back(describe_broadcast(tensor.dtype, tensor.shape.numel(), offset));
      batch.bytes += -batch.bytes & (kTensorAlignment - 1);
    }
  }
  return batches;
}

// A host that has been silent for a minute counts as dead.
void keep_alive(const Fd& socket) {
  const auto set = [&](int level, int option, int value) {
    ::setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(IPPROTO_TCP, TCP_KEEPCNT, 3);
}

}  // namespace

void TrainerGroup::Unmap::operator()(std::byte* start) const { ::munmap(start, kSharedBytes); }

TrainerGroup::TrainerGroup(GroupSpec spec, const Patience& patience,
                           const std::function<void()>& poll)
    : spec_(std::move(spec)),
      patience_(patience),
      memory_(::memfd_create("lockstep-broadcast", MFD_CLOEXEC)) {
  if (!memory_ || ::ftruncate(memory_.get(), kSharedBytes) != 0)
    fail_errno<CommError>("cannot make the memory for broadcasts");
  void* start = ::mmap(nullptr, kSharedBytes, PROT_READ, MAP_SHARED, memory_.get(), 0);
  if (start == MAP_FAILED) fail_errno<CommError>("cannot map the memory for broadcasts");
  mapping_.reset(static_cast<std::byte*>(start));

  for (int index = 0; index < spec_.ranks; ++index) receivers_.emplace_back(memory_);
  watch_trainer(poll);
  ask_all([&](int index) -> Json {
    return Json::Object{{"name", spec_.name},
                        {"host", spec_.master.host},
                        {"port", spec_.master.port},
                        {"backend", spec_.backend},
                        {"size", spec_.world_size},
                        {"rank", spec_.first_rank + index},
                        {"index", index},
                        {"is_on_gpu", spec_.is_on_gpu},
                        // Later than ours, whose message says more.
                        {"timeout", 60 + to_seconds(to_clock(patience_.to_send))}};
  });
  await_replies();
}

// A trainer calls the servers first, and only then opens its store.
void TrainerGroup::watch_trainer(const std::function<void()>& poll) {
  const net::Limit limit{Deadline::after(patience_.to_listen), &patience_.cancel};
  while (!trainer_) {
    try {
      trainer_ = net::connect_tcp(spec_.master, limit);
    } catch (const CommError& error) {
      if (limit.deadline.passed())
        fail<CommError>("the trainer did not listen in time (--client-timeout): {}", error.what());
      net::wait_any({}, {Deadline::after(kRetryPause), &patience_.cancel});
      poll();
    }
  }
  keep_alive(trainer_);
}

void TrainerGroup::receive(const Bucket& bucket, const Put& put) {
  const std::vector<Batch> batches = plan_batches(bucket, mapping_.get());
  const auto ask_for = [&](size_t batch) {
    if (batch < batches.size()) ask_all([&](int) { return Json(batches[batch].broadcasts); });
  };
  ask_for(0);
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    await_replies();
    ask_for(batch + 1);
    put(batches[batch].tensors);
  }
}

std::vector<pollfd> TrainerGroup::sockets() const {
  std::vector<pollfd> all{{trainer_.get(), POLLIN, 0}};
  for (const Receiver& receiver : receivers_) all.push_back({receiver.socket().get(), POLLIN, 0});
  return all;
}

bool TrainerGroup::has_news() const {
  std::vector<pollfd> all = sockets();
  return net::wait_any(all, {Deadline(Clock::now())});
}

void TrainerGroup::check() { have_replied(); }

void TrainerGroup::trim() const {
  ::fallocate(memory_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kSharedBytes);
}

void TrainerGroup::ask_all(const std::function<Json(int)>& command) {
  const net::Limit limit{Deadline::after(patience_.to_send), &patience_.cancel};
  int index = 0;
  for (Receiver& receiver : receivers_) receiver.ask(command(index++), limit);
}

bool TrainerGroup::have_replied() {
  const auto check_trainer = [&](Clock::duration wait) {
    if (!net::wait_for(trainer_, POLLIN, {Deadline::after(wait), &patience_.cancel})) return;
    fail<CommError>("the trainer at {} has gone", net::to_string(spec_.master));
  };
  check_trainer({});
  try {
    bool all = true;
    for (Receiver& receiver : receivers_) all = receiver.has_replied() && all;
    return all;
  } catch (const CommError&) {
    check_trainer(4 * kRetryPause);  // A receiver may notice the trainer's death first.
    throw;
  }
}

void TrainerGroup::await_replies() {
  const net::Limit limit{Deadline::after(patience_.to_send), &patience_.cancel};
  std::vector<pollfd> all = sockets();
  while (!have_replied()) {
    if (net::wait_any(all, limit)) continue;
    fail<CommError>("the trainer at {} sent nothing in time (--trainer-timeout)",
                    net::to_string(spec_.master));
  }
}

}  // namespace lockstep::server
