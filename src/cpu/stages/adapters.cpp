#include "cpu/stages/adapters.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace lockstep::cpu {
namespace {

Bytes bytes_of(const Memory& memory, const Weight& matrix) {
  return {memory.address(matrix.location),
          panel_count(matrix.shape[0]) * panel_bytes(matrix.dtype, matrix.shape[1])};
}

// A task is one tile of rows for one op.
class ShrinkStage : public Stage {
 public:
  explicit ShrinkStage(std::vector<Adapters> adapters) : adapters_(std::move(adapters)) {}

  size_t scratch_floats() const override { return adapters_[0].shrink_floats(); }
  std::string_view name() const override { return "adapters"; }

  Work work(const Launch& launch) const override {
    Work total;
    for (const Adapters& one : adapters_) total += one.work(launch);
    return total;
  }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const auto tiles = adapters_[0].rows(launch).tiles();
    const int64_t count = std::ssize(tiles);
    member.for_each(std::ssize(adapters_) * count, [&](int64_t task) {
      const int64_t tile = task % count;
      adapters_[task / count].shrink(launch, tiles[tile], tiles[(tile + 1) % count], scratch);
    });
  }

 private:
  std::vector<Adapters> adapters_;
};

}  // namespace

Adapters::Adapters(const StageContext& context, const Op& op, Workspace& workspace)
    : kernels_(&context.kernels),
      in_(context.matrix(op.inputs.back())),
      shrunk_(take_room(context.program, op, workspace)),
      outputs_(context.output(op).type.width) {
  for (const auto& [id, a, b, scale] : std::get<op::Linear>(op.operation).adapters) {
    check_invariant(!in_.type.own_rows, "an adapter's input has all the rows");
    adapters_[id] = {bytes_of(context.memory, a), bytes_of(context.memory, b), a.shape[0], scale};
  }
}

Matrix Adapters::take_room(const Program& program, const Op& op, Workspace& workspace) {
  int64_t rank = 0;
  for (const auto& adapter : std::get<op::Linear>(op.operation).adapters)
    rank = std::max(rank, adapter.a.shape[0]);
  return workspace.take(rank > 0 ? program.max_rows : 0, program.type(op.inputs.back()).dtype,
                        rank);
}

Work Adapters::work(const Launch& launch) const {
  Work total;
  const Adapter* previous = nullptr;
  for (const AdapterRows::Tile& tile : rows(launch).tiles()) {
    const Adapter* adapter = find(tile.adapter);
    if (adapter == nullptr) continue;
    Work more = Product(*kernels_, in_).work(tile.places.size(), adapter->rank);
    if (std::exchange(previous, adapter) == adapter) more.bytes = 0;
    total += more;
  }
  return total;
}

void Adapters::shrink(const Launch& launch, const AdapterRows::Tile& tile,
                      const AdapterRows::Tile& next, float* scratch) const {
  const Adapter* adapter = find(tile.adapter);
  if (adapter == nullptr || outputs_ == 0) return;
  const Matrix gathered{reinterpret_cast<std::byte*>(scratch + kTileFloats), in_.stride, in_.type};
  const int64_t count = tile.places.size();
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(gathered.at(i, 0), in_.at(rows(launch).row_at(tile.places.begin + i), 0),
                row_bytes(in_.type.dtype, in_.type.width));
  }

  const Product product(*kernels_, gathered);
  const Adapter* following = find(next.adapter);
  const Bytes afterwards = following != nullptr ? product.panel(following->a.data(), 0) : Bytes();
  for (int64_t column = 0; column < adapter->rank; column += kPanelWidth) {
    const int64_t panel = column / kPanelWidth;
    const int64_t width = std::min<int64_t>(kPanelWidth, adapter->rank - column);
    const bool is_last = column + width == adapter->rank;
    const Bytes ahead = is_last ? afterwards : product.panel(adapter->a.data(), panel + 1);
    product.run<1>({0, count}, {product.panel(adapter->a.data(), panel)}, {ahead}, scratch,
                   [&](Range done) {
                     for (int64_t i = 0; i < done.size(); ++i) {
                       kernels_->store(shrunk_.at(tile.places.begin + done.begin + i, column),
                                       shrunk_.type.dtype, scratch + i * kPanelWidth, width);
                     }
                   });
  }
}

void Adapters::expand(const Launch& launch, int64_t panel, Range block, float* terms,
                      float* sums) const {
  const AdapterRows& sorted = rows(launch);
  // Row by row, since at -O2 g++ vectorises only a fill of known length.
  for (int64_t row = block.begin; row < block.end; ++row)
    std::fill_n(terms + row * kPanelWidth, kPanelWidth, -0.0F);
  const int64_t next_panel = std::min(panel + 1, panel_count(outputs_) - 1);
  for (const AdapterRows::Tile& tile : sorted.tiles()) {
    // An adapter's rows are in order. Terms for some outside the block do no harm.
    if (sorted.row_at(tile.places.begin) >= block.end ||
        sorted.row_at(tile.places.end - 1) < block.begin)
      continue;
    const Adapter* adapter = find(tile.adapter);
    if (adapter == nullptr) continue;
    const Product product(*kernels_, shrunk_.columns(0, adapter->rank));
    const auto scatter = [&](Range places) {
      kernels_->scale(sums, adapter->scale, places.size() * kPanelWidth);
      for (int64_t i = 0; i < places.size(); ++i) {
        std::memcpy(terms + int64_t{sorted.row_at(places.begin + i)} * kPanelWidth,
                    sums + i * kPanelWidth, kLineBytes);
      }
    };
    product.run<1>(tile.places, {product.panel(adapter->b.data(), panel)},
                   {product.panel(adapter->b.data(), next_panel)}, sums, scatter);
  }
}

const Adapters::Adapter* Adapters::find(int32_t id) const {
  const auto found = adapters_.find(id);
  return found != adapters_.end() ? &found->second : nullptr;
}

StagePtr make_shrink(std::vector<Adapters> adapters) {
  return std::make_unique<ShrinkStage>(std::move(adapters));
}

}  // namespace lockstep::cpu
