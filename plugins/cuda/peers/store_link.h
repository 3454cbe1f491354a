#pragma once

#include <atomic>
#include <vector>

#include "peers/link.h"

namespace lockstep::gpu {

/// Moves bytes in host memory through the job's store, and waits for them. It is slow, but works
/// where NCCL does not: between ranks that share a GPU.
class StoreLink : public Link {
 public:
  explicit StoreLink(const BackendRequest& request)
      : request_(request), sent_pieces_(request.size), received_pieces_(request.size) {}

  bool is_queued() const override { return false; }
  void exchange(Messages sent, Messages received) override;
  void abort() noexcept override { is_aborted_ = true; }

 private:
  std::string take(const std::string& key);

  BackendRequest request_;
  std::vector<uint64_t> sent_pieces_;
  std::vector<uint64_t> received_pieces_;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace lockstep::gpu
