#pragma once

#include <functional>

#include "platform/region.h"
#include "weights/load/ledger.h"
#include "weights/load/loader.h"
#include "worker/peers/control.h"
#include "worker/update/weight_digest.h"
#include "worker/update/weight_exchange.h"

namespace lockstep::worker {

/// One rank's weights, and the updates that replace them. The ranks of `peers` make the same calls
/// and throw the same errors. After an error the caller must call abandon().
///
/// Some peers may share the memory. None of them steps while another writes, since a control call
/// begins and ends with all peers in it, and their ledgers agree on whether they can serve after
/// it.
class WeightStore {
 public:
  struct Groups {
    comm::Group& peers;
    comm::Group& holders;  ///< The fewest ranks that have all of the model between them.
    int replica_size = 1;
    comm::GroupOptions device;  ///< For the group over which device tensors travel.
    int host = 0;               ///< Equal for the ranks of one host.
  };

  /// `poll` is called often while loading, on several threads at once, and may throw.
  WeightStore(Platform& platform, Region& memory, const weights::WeightTable& table,
              const Groups& groups, std::function<void()> poll, weights::Portion portion = {});

  const weights::Ledger& ledger() const { return ledger_; }

  /// Fills the weights at start-up, when even replicas that are not peers must have the same.
  void load(const EngineOptions& options, comm::Group& everyone);
  void put(const LocalCall& call, bool commits);
  void update_from_disk(const control::LoadWeights& request);
  void abandon();

  /// Gives the memory back; every tensor is then missing.
  void discard();
  /// Gives a device's memory back, and keeps the weights on the host until wake().
  void offload();
  void wake();
  /// Each replica reads its own weights back, and they must agree.
  std::string digest();
  /// Compares whole tensors in host memory with the stored weights of the same names, and returns
  /// the name of the first that differs. Each rank may pass other tensors, or none.
  std::optional<std::string> find_changed(std::span<const NamedTensor> tensors);

 private:
  void write_all(const weights::WeightSource& source);
  std::vector<HeldOffer> collect_offers(comm::Group& group, const LocalCall& call, bool commits);
  void check_offer(const weights::Offer& offer) const;
  void check_device(const NamedTensor& tensor) const;
  std::vector<HeldOffer> admit(std::vector<HeldOffer> offers, bool commits);
  std::string compare_digests();
  void read_back(const std::function<void()>& read);

  Platform& platform_;
  Region& memory_;
  const weights::WeightTable& table_;
  weights::WeightIo io_;
  comm::Group& peers_;
  comm::Group& holders_;
  int replica_size_;
  int host_;
  weights::Portion portion_;
  bool is_awake_ = false;
  std::function<void()> poll_;
  weights::Ledger ledger_;
  StoredWeights stored_{table_, io_, ledger_, holders_};
  DeviceRoute device_route_;
  std::optional<comm::Tensor> offloaded_;
};

}  // namespace lockstep::worker
