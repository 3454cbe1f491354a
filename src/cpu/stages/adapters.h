#pragma once

#include <map>

#include "cpu/stages/product.h"

namespace lockstep::cpu {

/// The low-rank adapters of one Linear op. A stage of its own takes their rows down to the rank,
/// and the op's stage takes them up again, one panel of outputs at a time.
class Adapters {
 public:
  /// For an op that has no adapters.
  Adapters() = default;
  Adapters(const StageContext& context, const Op& op, Workspace& workspace);

  /// Room for the op's rows between the two stages.
  static Matrix take_room(const Program& program, const Op& op, Workspace& workspace);

  bool applies(const Launch& launch) const {
    return !adapters_.empty() && !rows(launch).tiles().empty();
  }
  const AdapterRows& rows(const Launch& launch) const {
    return launch.index.adapter_rows(in_.type);
  }
  Work work(const Launch& launch) const;

  size_t shrink_floats() const { return kTileFloats + kMaxTileRows * in_.stride / sizeof(float); }
  /// `next` is the tile to prefetch for.
  void shrink(const Launch& launch, const AdapterRows::Tile& tile, const AdapterRows::Tile& next,
              float* scratch) const;
  /// Writes what to add to 32 outputs of each row of the block: -0.0, which changes no bit, for a
  /// row without an adapter. `sums` has kTileFloats.
  void expand(const Launch& launch, int64_t panel, Range block, float* terms, float* sums) const;

 private:
  struct Adapter {
    Bytes a;
    Bytes b;
    int64_t rank;
    float scale;
  };

  const Adapter* find(int32_t id) const;

  const KernelSet* kernels_ = nullptr;
  std::map<int32_t, Adapter> adapters_;
  Matrix in_;
  Matrix shrunk_;  // Its rows are in AdapterRows' order.
  int64_t outputs_ = 0;
};

/// The first of the two stages, for the adapters of Linear ops on one input.
StagePtr make_shrink(std::vector<Adapters> adapters);

}  // namespace lockstep::cpu
