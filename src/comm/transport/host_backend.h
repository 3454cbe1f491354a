#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/transport/call.h"
#include "comm/transport/fabric.h"
#include "comm/transport/lane.h"
#include "lockstep/plugin/backend.h"

namespace lockstep::comm {

/// The collectives of "shm", "gloo" and "auto". All three run this code, and the fabric only moves
/// bytes, so they give the same bits and make the same checks. Arguments have been validated.
class HostBackend final : public Backend {
 public:
  /// A collective step of the setup. The log's current entry is the call under way.
  HostBackend(Setup& setup, Channel& channel, const CallLog& log, Fabric::Plan plan,
              size_t buffer_bytes);

  int rank() const override { return fabric_.channel().rank(); }
  int size() const override { return fabric_.channel().size(); }

  void all_reduce(const TensorView& output, const TensorView& input, ReduceOp op) override;
  void reduce_scatter(const TensorView& output, Views inputs, ReduceOp op) override;
  void all_gather(Views outputs, const TensorView& input) override;
  void gather(Views outputs, const TensorView& input, int root) override;
  void all_to_all(Views outputs, Views inputs) override;
  void broadcast(const TensorView& tensor, int root) override;
  void barrier() override;
  void send(const TensorView& tensor, int peer) override;
  void recv(const TensorView& tensor, int peer) override;
  /// The fabric's hooks do this.
  void abort() noexcept override {}

 private:
  using Layout = Lane::Layout;

  /// What this rank sends to one party and expects from it. Null stands for nothing.
  struct Route {
    const TensorView* out = nullptr;
    const TensorView* in = nullptr;
  };

  // Each near member has two outboxes for the group and then two for each peer. Each far member has
  // an inbox for the group and then one for the pair.
  size_t near_stride() const { return 2 * (outbox_bytes_ + size() * pair_outbox_bytes_); }
  size_t far_stride() const { return outbox_bytes_ + pair_outbox_bytes_; }
  std::byte* memory_of(int member) const;
  Lane& pair_lane(int peer);
  void transfer_pair(int peer, Route route);

  /// Starts a call on a lane, with the routes that `route_of(party)` gives.
  template <typename RouteOf>
  void begin(Lane& lane, Layout layout, const RouteOf& route_of);
  /// Publishes what lies at `offset` in the outgoing views.
  void publish_chunk(size_t offset);
  /// Returns whether a further round follows. Throws CommError if the calls don't match.
  bool collect();
  [[noreturn]] void report_mismatch();
  std::string describe_routes() const;

  void transfer();
  void reduce_routes(const TensorView& output, ReduceOp op);
  void reduce_in_shares(const TensorView& output, const TensorView& input, ReduceOp op);
  void reduce_inboxes(Layout layout, const TensorView& own, size_t offset, size_t length,
                      ReduceOp op, std::byte* result);

  const CallLog& log_;
  Fabric fabric_;
  size_t outbox_bytes_;
  size_t pair_outbox_bytes_;
  std::optional<Lane> group_lane_;
  std::vector<std::optional<Lane>> pair_lanes_;
  /// Stands in for a strided view during a reduction.
  Pages scratch_;

  // The call under way. The vectors are kept so that calls allocate nothing.
  Lane* lane_ = nullptr;
  Layout layout_ = Layout::kCommon;
  Stamp stamp_;
  std::vector<Route> routes_;
  std::vector<size_t> lengths_;
  std::vector<const std::byte*> terms_;
};

}  // namespace lockstep::comm
