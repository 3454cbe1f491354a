#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/panel.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kTileFloats = kMaxTileRows * kPanelWidth;

// 32 outputs of one linear op: the unit of work.
struct Panel {
  const std::byte* weights = nullptr;
  const float* bias = nullptr;
  Matrix out;
  int64_t column = 0;
  size_t width = 0;
};

std::vector<Panel> panels_of(const StageContext& context, const Op& op, const Matrix& out) {
  const auto& [matrix, bias] = std::get<op::Linear>(op.operation);
  const std::byte* weights = context.memory.address(matrix.location);
  std::vector<Panel> panels;
  for (int64_t column = 0; column < matrix.shape[0]; column += kPanelWidth) {
    panels.push_back(
        {.weights = weights,
         .bias = bias ? context.memory.address<float>(bias->location) + column : nullptr,
         .out = out,
         .column = column,
         .width = std::min<size_t>(kPanelWidth, matrix.shape[0] - column)});
    weights += panel_bytes(matrix.dtype, matrix.shape[1]);
  }
  return panels;
}

// A task takes `kPanelsPerTask` consecutive panels through all the rows, so their weights come from
// memory once and from the L2 cache after that. Meanwhile it prefetches the next task's.
template <int kPanelsPerTask>
class LinearStage : public Stage {
 public:
  LinearStage(const KernelSet& kernels, const Matrix& in, std::vector<Panel> panels)
      : kernels_(kernels),
        tiles_(kernels.tiles(in.type.dtype)),
        in_(in),
        panel_bytes_(panel_bytes(in.type.dtype, in.type.width)),
        panels_(std::move(panels)) {}

  size_t scratch_floats() const override { return kPanelsPerTask * kTileFloats; }

  std::span<const std::byte> first_weights() const override {
    if (panels_.empty()) return {};
    return {panels_.front().weights, panel_bytes_};
  }

  void prefetch_afterwards(std::span<const std::byte> weights) override { afterwards_ = weights; }

  void run(const Step& step, ThreadTeam::Member& member, float* scratch) override {
    const int64_t rows = step.rows_of(in_).size();
    const int64_t tile_count = ceil_div(rows, tiles_.max_rows);
    member.for_each(panels_.size() / kPanelsPerTask, [&](int64_t task) {
      const size_t first = task * kPanelsPerTask;
      for (int64_t tile = 0; tile < tile_count; ++tile) {
        const Range tile_rows = even_share(rows, tile_count, tile);
        for (size_t i = 0; i < kPanelsPerTask; ++i) {
          const auto ahead = prefetch_share(first + i + kPanelsPerTask, tile_count, tile);
          multiply(panels_[first + i], tile_rows, ahead, scratch + i * kTileFloats);
        }
        write_out(panels_[first], tile_rows, scratch);
      }
    });
  }

 private:
  // Spreading a panel's prefetch over all the tiles keeps memory busy while we compute.
  std::span<const std::byte> prefetch_share(size_t panel, int64_t tile_count, int64_t tile) const {
    std::span<const std::byte> weights = afterwards_;
    if (panel < panels_.size()) weights = {panels_[panel].weights, panel_bytes_};
    const Range share = even_share(weights.size(), tile_count, tile);
    return weights.subspan(share.begin, share.size());
  }

  void multiply(const Panel& panel, Range rows, std::span<const std::byte> ahead,
                float* sums) const {
    const size_t row_bytes = in_.type.width * size_of(in_.type.dtype);
    const size_t lines = panel_bytes_ / kLineBytes;
    const Tile tile{.in = in_.row<std::byte>(rows.begin),
                    .in_stride = in_.stride,
                    .panel = panel.weights,
                    .lines = static_cast<int64_t>(row_bytes / kLaneBytes),
                    .out = sums,
                    .out_stride = kPanelWidth,
                    .prefetch = ahead.empty() ? panel.weights : ahead.data(),
                    .prefetch_step = std::min<size_t>(ceil_div(ahead.size(), lines), kLineBytes)};
    if (tile.lines > 0) tiles_(rows.size(), tile);
    if (row_bytes % kLaneBytes != 0) multiply_half_line(tile, rows.size());
    if (panel.bias == nullptr) return;
    for (float* row = sums; row < sums + rows.size() * kPanelWidth; row += kPanelWidth) {
      kernels_.add(row, row, panel.bias, panel.width);
    }
  }

  // An odd number of bfloat16 inputs ends in half a lane, and what follows it could be a NaN.
  void multiply_half_line(Tile tile, int64_t rows) const {
    uint32_t lanes[kMaxTileRows] = {};
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(&lanes[row], tile.in + row * tile.in_stride + tile.lines * kLaneBytes,
                  kLaneBytes / 2);
    }
    tile.in = reinterpret_cast<const std::byte*>(lanes);
    tile.in_stride = kLaneBytes;
    tile.panel += tile.lines * kLineBytes;
    tile.accumulate = tile.lines > 0;
    tile.lines = 1;
    tiles_(rows, tile);
  }

  void write_out(const Panel& panel, Range rows, float* sums) const {
    if constexpr (kPanelsPerTask == 2) {
      kernels_.gated_silu(sums, sums, sums + kTileFloats, rows.size() * kPanelWidth);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kPanelWidth) {
      kernels_.store(panel.out.at(row, panel.column), panel.out.type.dtype, sums, panel.width);
    }
  }

  const KernelSet& kernels_;
  const TileKernels& tiles_;
  Matrix in_;
  size_t panel_bytes_;
  std::vector<Panel> panels_;
  std::span<const std::byte> afterwards_;
};

}  // namespace

StagePtr make_linear(const StageContext& context, std::span<const Op> ops) {
  std::vector<Panel> panels;
  for (const Op& op : ops) {
    std::ranges::copy(panels_of(context, op, context.output(op)), std::back_inserter(panels));
  }
  return std::make_unique<LinearStage<1>>(context.kernels, context.input(ops[0]),
                                          std::move(panels));
}

StagePtr make_gated_linear(const StageContext& context, std::span<const Op> ops) {
  const Matrix& out = context.output(ops[2]);
  const std::vector<Panel> gates = panels_of(context, ops[0], out);
  const std::vector<Panel> ups = panels_of(context, ops[1], out);
  std::vector<Panel> panels;
  for (size_t i = 0; i < gates.size(); ++i) panels.insert(panels.end(), {gates[i], ups[i]});
  return std::make_unique<LinearStage<2>>(context.kernels, context.input(ops[0]),
                                          std::move(panels));
}

}  // namespace lockstep::cpu
