#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/plugin/backend.h"

namespace lockstep::comm {

enum class Op : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kGather,
  kAllToAll,
  kBroadcast,
  kBarrier,
  kSend,
  kRecv,
};

/// What a call moves.
enum class Cargo : uint8_t { kTensor, kBytes, kTensors };

/// Folds a value into a fingerprint. It runs a few times in every call, so it is one
/// multiplication.
constexpr uint64_t fingerprint(uint64_t state, uint64_t value) {
  const uint64_t product = (state + value + 1) * 0x9E3779B97F4A7C15;
  return product ^ (product >> 32);
}

uint64_t fingerprint(const TensorView& view);
uint64_t fingerprint(Backend::Views views);

/// One call on a group, as the user made it.
struct Call {
  Op op = Op::kBarrier;
  Cargo cargo = Cargo::kTensor;
  /// This member's tensor, if the call has just one.
  const TensorView* tensor = nullptr;
  /// A fingerprint of the shapes that all members know and must agree on, if there are any.
  uint64_t shapes = 0;
  std::optional<ReduceOp> reduction;
  /// The root, or the peer of a send or recv.
  std::optional<int> member;
  std::optional<int> dim;
  std::optional<int> gather_dim;

  bool is_collective() const { return op != Op::kSend && op != Op::kRecv; }
};

/// Numbers a communicator's calls, and keeps the last few.
class CallLog {
 public:
  class Entry {
   public:
    const Call& call() const { return call_; }
    /// "all_gather #412"
    std::string title() const;
    /// "all_gather #412 (float32 [2, 3], dim 1)"
    std::string describe() const;
    /// Equal on all members whose calls and groups match, leaving their tensors aside.
    uint64_t signature() const;

   private:
    friend class CallLog;

    Call call_;
    int group_ = 0;
    uint64_t number_ = 0;
    Dtype dtype_ = Dtype::kF32;
    std::optional<Shape> shape_;
  };

  explicit CallLog(int size) : pair_counts_(size) {}

  /// Numbers the groups that share the communicator. All members enrol theirs in one order.
  int enrol(const std::string& group_name);
  const Entry& record(int group, const Call& call);
  bool empty() const { return total_ == 0; }
  const Entry& current() const { return entries_[(total_ - 1) % entries_.size()]; }
  /// Equal on all members that have made the same collectives.
  uint64_t history() const { return history_; }
  /// With the name of its group, if there are several.
  std::string describe(const Entry& entry) const;
  /// Oldest first, each line starting with `indent`.
  std::string describe(std::string_view indent) const;

 private:
  std::vector<std::string> group_names_;
  std::array<Entry, 8> entries_;
  uint64_t total_ = 0;
  uint64_t collective_count_ = 0;
  std::vector<uint64_t> pair_counts_;
  uint64_t history_ = 0;
};

/// "float32 [2, 3]"
std::string describe(const TensorView& view);

}  // namespace lockstep::comm
